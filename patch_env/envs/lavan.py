"""`LaVAN-v0`: the white-box attack of Karmon, Zoran and Goldberg."""

from collections.abc import Sequence
from functools import partial

from pydantic import SkipValidation

from patch_env.envs.arguments import Arguments
from patch_env.envs.single import PatchEnv
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.config import LavanConfig, copy_config
from patch_env.episodes.lavan import LavanEpisodes
from patch_env.errors import InputError
from patch_env.inputs.images import ImageLike
from patch_env.oracle.oracle import Oracle
from patch_env.scoring.white_box import differentiate
from patch_env.spaces.mask import MaskSpace
from patch_env.spaces.space import compute_square_side
from patch_env.victims.victim import Victim


class LaVANArguments(LavanConfig, Arguments):
    space_type = MaskSpace

    patch_size: SkipValidation[int | Sequence[int] | None] = None
    patch_area: float | None = None
    position: SkipValidation[Sequence[int] | None] = None
    mask: SkipValidation[ImageLike | None] = None

    def _create_space(self, size: tuple[int, int]) -> MaskSpace:
        if sum(value is not None for value in (self.patch_size, self.patch_area, self.mask)) > 1:
            raise InputError("give only one of patch_size, patch_area and mask")
        if self.mask is not None:
            if self.position is not None:
                raise InputError("position does not apply with mask, which has its own")
            return MaskSpace.from_image(self.mask, size)
        area = 0.02 if self.patch_area is None else self.patch_area
        sides = compute_square_side(area, size) if self.patch_size is None else self.patch_size
        return MaskSpace.from_rectangle(sides, self.position, size)

    def create_episodes(self, oracle: Oracle, victim: Victim) -> LavanEpisodes:
        space = self._create_space(oracle.task_set.size)
        config = copy_config(LavanConfig, self)
        return LavanEpisodes(oracle, partial(differentiate, victim), space, config)


class LaVANEnv(PatchEnv[LavanEpisodes]):
    """Change the pixels of one patch, with the victim's gradient in view.

    Action: a Box in [-1, 1], added to the patch. It is `episodes.shape` flattened.
    Observation: `patch`, and the `gradient` with respect to it, both shaped like the action.
    Reward: the change in ln p(target), or in ln(1 - p(label)).
    End: at a success where that probability reaches `confidence`; truncated after `max_steps`.
    Cost: a step is one query and one gradient call, and a reset one gradient call.

    Args:
        patch_size, patch_area: a side or (height, width) in pixels; or a square's fraction of the
            image, by default 0.02.
        position: the top-left (row, column). By default it is near the top left corner.
        mask: in place of those, the pixels to cover: an array or image of the image's size.
        domain: "image" keeps the patch in [0, 1] and scores it in 8 bits; "network" does neither.
        gradient: "logits", of the target's logit less the label's; or "log_odds", of the
            target's against all others'. Untargeted, the target is whichever other class leads.
    """

    arguments_type = LaVANArguments


class LaVANVectorEnv(PatchVectorEnv[LavanEpisodes]):
    arguments_type = LaVANArguments

"""`TexturePatch-v0`: the task of one of the agents of the paper's TPA."""

from pydantic import SkipValidation

from patch_env.envs.arguments import PlacementArguments, Seed
from patch_env.envs.single import PlacementEnv
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.inputs.class_files import ClassMapLike
from patch_env.inputs.classes import ClassLike
from patch_env.spaces.shipped import DictionaryLike, open_dictionary
from patch_env.spaces.space import compute_square_side
from patch_env.spaces.texture import TextureSpace
from patch_env.task_set import TaskSet


class TextureArguments(PlacementArguments):
    space_type = TextureSpace

    patch_area: float = 0.04
    dictionary: SkipValidation[DictionaryLike] = None
    texture_class: SkipValidation[ClassLike | None] = None
    pool_seed: Seed = 0
    class_map: SkipValidation[ClassMapLike | None] = None

    def create_space(self, task_set: TaskSet) -> TextureSpace:
        side = compute_square_side(self.patch_area, task_set.size)
        dictionary = open_dictionary(self.dictionary)
        return TextureSpace(
            task_set, side, dictionary, self.texture_class, self.pool_seed, self.class_map
        )


class TexturePatchEnv(PlacementEnv):
    """Paste squares cut from a dictionary's textures onto an image, to change its class.

    Action: for each patch, (row, column, texture, crop row, crop column). Both positions are
        top-left corners, in the image and in the texture.
    Observation: by default, the choices so far and which comes next.
    Reward: 0 until the last step, which makes the episode's one query and is Eq. 6 without its
        area term: ln p(target), or ln(1 - p(label)).
    End: when all patches are placed. That step's info has `success` and `area`.

    Args:
        patch_area: one patch's fraction of the image.
        dictionary: a dictionary's directory; by default the one that comes with the package.
        texture_class: whose textures to use. By default the target's or, untargeted, a pool
            from other classes than the label.
        pool_seed: draws that pool, unless the dictionary has its own, as the default one has.
        class_map: from the victim's classes to ImageNet's, whose textures then serve for them.
        patches: squares in an episode.
        episode: "attack" makes an episode a whole attack, of up to `max_queries` steps.
    """

    arguments_type = TextureArguments


class TexturePatchVectorEnv(PlacementVectorEnv):
    arguments_type = TextureArguments

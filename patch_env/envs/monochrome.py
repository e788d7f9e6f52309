"""`MonochromePatch-v0`: the paper's MPA."""

import math
from typing import Literal

from pydantic import PositiveFloat

from patch_env.envs.arguments import PlacementArguments
from patch_env.envs.single import PlacementEnv
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.episodes.config import PatchCount
from patch_env.spaces.monochrome import MonochromeSpace
from patch_env.task_set import TaskSet


class MonochromeArguments(PlacementArguments):
    space_type = MonochromeSpace

    patches: PatchCount = 3
    color: Literal["gray", "rgb"] = "gray"
    sigma: PositiveFloat = 400
    patch_area: float | None = None

    def create_space(self, task_set: TaskSet) -> MonochromeSpace:
        default_area = 0.04 if self.episode == "attack" else None
        area = default_area if self.patch_area is None else self.patch_area
        return MonochromeSpace(task_set.size, self.color, area)

    def get_area_sigma(self) -> float:
        return math.inf if self.episode == "attack" else self.sigma


class MonochromePatchEnv(PlacementEnv):
    """Cover as little of an image as possible with single-colour rectangles, to change its class.

    Action: for each patch, (row, column, row, column[, R, G, B]). The two corners are opposite,
        in any order, and both included.
    Observation: by default, the choices so far and which comes next.
    Reward: 0 until the last step, which makes the episode's one query and is Eq. 6:
        ln p(target), or ln(1 - p(label)), less covered pixels / sigma^2.
    End: when all patches are placed. That step's info has `success` and `area`.

    Args:
        color: "gray", which is (124, 116, 104), or "rgb".
        sigma: of Eq. 6, in pixels.
        patches: rectangles in an episode.
        patch_area: the maximum area of one, as a fraction of the image. A larger one is shrunk
            about its centre. By default there is no limit or, in an attack episode, 0.04.
        episode: "attack" makes an episode a whole attack, of up to `max_queries` steps.
    """

    arguments_type = MonochromeArguments


class MonochromePatchVectorEnv(PlacementVectorEnv):
    arguments_type = MonochromeArguments

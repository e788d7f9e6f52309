"""`PixelPatch-v0`: one square whose every pixel is the agent's to choose."""

from patch_env.config import Count
from patch_env.envs.arguments import PlacementArguments
from patch_env.envs.single import PlacementEnv
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.spaces.pixel import PixelSpace
from patch_env.task_set import TaskSet


class PixelArguments(PlacementArguments):
    space_type = PixelSpace

    patch_size: Count = 20

    def create_space(self, task_set: TaskSet) -> PixelSpace:
        return PixelSpace(task_set.size, self.patch_size)


class PixelPatchEnv(PlacementEnv):
    """Paste a square of any pixels onto an image, to change its class.

    Action: the top-left (row, column), then the pixels from 0 to 255, as [3, side, side] flat.
    Observation: by default, the choices so far and which comes next.
    Reward: Eq. 6's log term, ln p(target) or ln(1 - p(label)), for the episode's one query.
    End: after one step. Its info has `success` and `area`.

    Args:
        patch_size: the square's side, in pixels.
    """

    arguments_type = PixelArguments


class PixelPatchVectorEnv(PlacementVectorEnv):
    arguments_type = PixelArguments

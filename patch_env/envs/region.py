"""`RegionPatch-v0`: DevoPatch's task."""

from pydantic import SkipValidation

from patch_env.envs.arguments import PlacementArguments
from patch_env.envs.single import PlacementEnv
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.inputs.files import PathLike
from patch_env.spaces.region import RegionSpace
from patch_env.task_set import TaskSet


class RegionArguments(PlacementArguments):
    space_type = RegionSpace

    images: SkipValidation[PathLike | None] = None

    def create_space(self, task_set: TaskSet) -> RegionSpace:
        return RegionSpace(task_set, self.images)

    def get_area_sigma(self) -> float:
        return 400


class RegionPatchEnv(PlacementEnv):
    """Replace as small a rectangle as possible by the same region of another image.

    Action: (row, column, row, column, image). The corners are opposite, and both included.
    Observation: by default, the choices so far and which comes next.
    Reward: Eq. 6 with a sigma of 400, for the episode's one query.
    End: after one step. Its info has `success` and `area`.

    Args:
        images: class directories, from which an action chooses among four images: of the target or,
            untargeted, of other classes than the label. Untargeted, sample images are the default.
    """

    arguments_type = RegionArguments


class RegionPatchVectorEnv(PlacementVectorEnv):
    arguments_type = RegionArguments

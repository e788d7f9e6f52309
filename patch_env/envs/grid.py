"""`GridPatch-v0`: the benchmark's task on a live victim."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from patch_env.config import Config, validate_count
from patch_env.envs.arguments import Arguments, PlacementArguments
from patch_env.envs.single import PatchEnv
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.config import DEFAULT_MAX_QUERIES, EpisodeConfig
from patch_env.episodes.grid import GridEpisodes
from patch_env.errors import InputError
from patch_env.oracle.oracle import Oracle
from patch_env.spaces.grid import CELL_COUNT, GridSpace, TextureGridSpace
from patch_env.task_set import TaskSet
from patch_env.victims.victim import Victim


class GridEpisodeArguments(Config):
    """The arguments that `GridPatch-v0` and `TabularPatch-v0` share."""

    max_queries: Annotated[int, validate_count(maximum=CELL_COUNT)] = DEFAULT_MAX_QUERIES
    action: Literal["discrete", "continuous"] = "discrete"


class _UntargetedArguments(Arguments):
    space_type = GridSpace

    @model_validator(mode="after")
    def _require_untargeted(self) -> Self:
        if self.targeted or self.target is not None:
            raise InputError("the grid task is untargeted, so it takes no target or targeted")
        return self


class GridArguments(GridEpisodeArguments, _UntargetedArguments):
    def create_episodes(self, oracle: Oracle, victim: Victim) -> GridEpisodes:
        config = EpisodeConfig(episode="attack", max_queries=self.max_queries, action=self.action)
        return GridEpisodes(oracle, TextureGridSpace(oracle.task_set), config)


class GridPresetArguments(PlacementArguments, _UntargetedArguments):
    """The preset `Grid`: the same patches, in the episodes that every attack uses."""

    def create_space(self, task_set: TaskSet) -> TextureGridSpace:
        return TextureGridSpace(task_set)


class GridPatchEnv(PatchEnv[GridEpisodes]):
    """Find the most damaging of 1,000 patches in a few queries, on any victim.

    Action: (row, column, texture), each from 0 to 9: one 1% patch on the clean image.
    Observation: the fraction of queries spent; the best margin so far, and its action, one-hot;
        then each query's action and margin, with zeros for those to come.
    Reward: the gain in the best margin, times the fraction of the episode that it lasts. The first
        step's is its margin, so the return is the mean over the steps of the best margin so far.
    End: after `max_queries` steps, whether or not one succeeded. Each step's info has `margin`
        and `success`.

    Args:
        max_queries: the steps of an episode, at most 1,000.
        action: "continuous" makes the action a Box in [-1, 1].
    """

    arguments_type = GridArguments


class GridPatchVectorEnv(PatchVectorEnv[GridEpisodes]):
    arguments_type = GridArguments

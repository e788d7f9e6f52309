"""`TabularPatch-v0`: the benchmark's task on stored margins."""

from collections.abc import Sequence

from pydantic import SkipValidation

from patch_env.envs.base import EnvArguments
from patch_env.envs.grid import GridEpisodeArguments
from patch_env.envs.single import PatchEnv
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.grid import TabularEpisodes
from patch_env.inputs.files import PathLike
from patch_env.tables.table import Split, load_table


class TabularArguments(GridEpisodeArguments, EnvArguments):
    split: Split | None = None
    victim: SkipValidation[str | Sequence[str] | None] = None
    table: SkipValidation[PathLike | None] = None

    def build_episodes(self) -> TabularEpisodes:
        """Return a batch of one episode, on a new oracle."""
        table = load_table(self.split, self.table, self.victim)
        episodes = TabularEpisodes.from_table(table)
        return episodes.create_batch(1, max_queries=self.max_queries, action=self.action)


class TabularPatchEnv(PatchEnv[TabularEpisodes]):
    """`GridPatch-v0` on stored margins. It needs no weights, images or network.

    Action, observation, reward and end: those of `GridPatch-v0`.
    Score: the last step's `info["regret"]`, which is 0 in all earlier steps. It is the mean over
        the steps of (the task's largest margin - the best so far) / (its largest - its smallest).

    Args:
        split: the shipped tables to use: "train" (default), "validation" or "test".
        table: in place of `split`, a directory from `patchattack table build`, or one of several.
        victim: one victim of those tables, or a list. By default all.
        max_queries, action: as for `GridPatch-v0`.
    """

    arguments_type = TabularArguments


class TabularPatchVectorEnv(PatchVectorEnv[TabularEpisodes]):
    arguments_type = TabularArguments

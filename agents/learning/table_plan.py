"""A training run on stored tables, and the descriptions of it that are stored."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from patch_env.agents.learning.evaluation import Evaluation
from patch_env.agents.learning.grid_learner import GridLearner
from patch_env.agents.learning.holdout import sample_held_out_rows
from patch_env.agents.learning.learner import Learner
from patch_env.agents.learning.metadata import GRID_ALGORITHM, Recipe, TrainingMetadata
from patch_env.agents.learning.sb3_learner import SB3Learner
from patch_env.agents.learning.stored_policy import TrainedPolicy
from patch_env.agents.table_episodes import resolve_table_agent, run_episodes
from patch_env.config import Config
from patch_env.envs.vector import PatchVectorEnv, PlacementVectorEnv
from patch_env.episodes.grid import GridEpisodes, TabularEpisodes
from patch_env.errors import InputError
from patch_env.inputs.images import ImageLike
from patch_env.tables.table import SPLITS, Table, load_table
from patch_env.victims.victim import Victim

TABLE_PREFIX = "table:"


def is_table_source(tasks: object) -> bool:
    return isinstance(tasks, str | os.PathLike) and str(tasks).startswith(TABLE_PREFIX)


def _load_source(source: object, victim: object = None) -> Table:
    """Load "table:SPLIT" or "table:DIRECTORY"."""
    if not is_table_source(source):
        raise InputError(
            f"eval_tasks must be table:SPLIT or table:DIR, as tasks is; got {source!r}"
        )
    name = str(source).removeprefix(TABLE_PREFIX)
    if name in SPLITS:
        return load_table(split=name, victim=victim)
    return load_table(table=name, victim=victim)


class TableTrainingDescription(Config):
    """Everything that must be equal for a resume."""

    table_sha256: str
    held_out_sha256: str
    recipe: Recipe
    envs: int
    seed: int


@dataclass(frozen=True)
class TablePlan:
    """The validated arguments of `train` on a table, other than its duration."""

    training: Table
    held_out: Table
    recipe: Recipe
    env_count: int
    seed: int

    @classmethod
    def load(
        cls,
        tasks: object,
        eval_tasks: object,
        victim: object,
        recipe: Recipe,
        env_count: int,
        seed: int,
    ) -> Self:
        """Without `eval_tasks`, hold out the validation split or a tenth of a table's images."""
        table = _load_source(tasks, victim)
        if eval_tasks is None and tasks == f"{TABLE_PREFIX}train":
            eval_tasks = f"{TABLE_PREFIX}validation"
        if eval_tasks is None:
            held_out = table.select_tasks(sample_held_out_rows(table.image_hashes.tolist()))
        else:
            held_out = _load_source(eval_tasks)
        training_rows = np.flatnonzero(~np.isin(table.image_hashes, held_out.image_hashes))
        if not len(training_rows):
            raise InputError(
                f"tasks {tasks} must contain an image that is not held out: pass a table of at "
                "least two images, or eval_tasks with other images"
            )
        return cls(table.select_tasks(training_rows), held_out, recipe, env_count, seed)

    def create_learner(self) -> Learner:
        """Return an untrained learner. It draws its seeds from the global generators."""
        episodes = TabularEpisodes.from_table(self.training).create_batch(
            self.env_count, **self.recipe.form.to_keywords()
        )
        if self.recipe.algorithm == GRID_ALGORITHM:
            envs = PatchVectorEnv[GridEpisodes].from_episodes(episodes)
            return GridLearner(self.recipe, envs, len(self.training))
        return SB3Learner(self.recipe, PlacementVectorEnv.from_episodes(episodes))

    def evaluate(self, directory: Path, training_queries: int) -> Evaluation:
        """Run one episode on each held-out task. A task's queries count up to its first success."""
        table = self.held_out
        margins = run_episodes(resolve_table_agent(TrainedPolicy(directory)), table, seed=0)
        has_succeeded = np.maximum.accumulate(margins > 0, axis=1)
        query_count = len(table) + int(np.count_nonzero(~has_succeeded[:, :-1]))
        success_count = int(np.count_nonzero(has_succeeded[:, -1]))
        evaluation = Evaluation.from_counts(
            training_queries, len(table), success_count, query_count
        )
        regrets = table.compute_regrets(np.arange(len(table)), margins)
        return evaluation.replace(regret=round(regrets.mean().item(), 4))

    def describe(self) -> TableTrainingDescription:
        return TableTrainingDescription(
            table_sha256=self.training.compute_sha256(),
            held_out_sha256=self.held_out.compute_sha256(),
            recipe=self.recipe,
            envs=self.env_count,
            seed=self.seed,
        )

    def list_victims(self) -> list[Victim]:
        """No live victim takes part: the tables' hashes identify them."""
        return []

    def iterate_images(self) -> Iterator[ImageLike]:
        return iter(())

    def create_metadata(self) -> TrainingMetadata:
        """Return the summary for `policy.json`, at 0 queries."""
        return TrainingMetadata(
            victim=self.training.victims[0],
            preset="Grid",
            seed=self.seed,
            dictionary=None,
            pool_seed=None,
            victims=self.training.architectures,
            tasks=len(self.training),
            tasks_sha256=self.training.compute_sha256(),
            held_back_sha256=self.held_out.compute_sha256(),
            envs=self.env_count,
            queries=0,
        )

"""Episodes of the grid task, on a live victim or on a table."""

from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from patch_env.episodes.actions import ActionReader
from patch_env.episodes.batch import Transition
from patch_env.episodes.config import DEFAULT_MAX_QUERIES, EpisodeConfig, copy_config
from patch_env.episodes.dynamics import QueryFunction
from patch_env.episodes.grid_history import GridHistory
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.oracle.oracle import Oracle
from patch_env.spaces.grid import GRID_SHAPE, to_actions, to_cells
from patch_env.spaces.space import SpaceIdentity
from patch_env.tables.scoring import DiagramGridSpace, create_table_oracle
from patch_env.tables.table import Table

_RENDERED_CELL_SIDE = 16


class GridDynamics:
    """Each step scores one patch on the clean image. An episode goes on after a success."""

    vector_low = -1
    progress = None

    def __init__(self, config: EpisodeConfig, count: int) -> None:
        is_continuous = config.action == "continuous"
        self.action_reader = ActionReader(GRID_SHAPE, len(GRID_SHAPE), is_continuous)
        self.history = GridHistory(count, config.max_queries or DEFAULT_MAX_QUERIES)
        self.vector_length = self.history.observations.shape[1]
        self.info_dtypes: dict[str, type] = {"margin": float, "success": bool}

    def restart(self, rows: np.ndarray) -> None:
        self.history.restart(rows)

    def advance(self, rows: np.ndarray, actions: ArrayLike, query: QueryFunction) -> Transition:
        history = self.history
        choices = self.action_reader.read(actions, rows)
        scores, _ = query(rows, choices[:, None], np.ones((len(rows), 1), bool))
        reward = history.record_queries(rows, to_cells(choices), scores.margin)
        # The observation shows the remaining queries, so the last step terminates the episode.
        terminated = history.query_counts[rows] == history.max_queries
        truncated = np.zeros(len(rows), bool)
        info = {"margin": scores.margin, "success": scores.success}
        return Transition(reward, terminated, truncated, ~truncated, info)

    def get_patches(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's last query."""
        query_counts = self.history.query_counts[rows]
        actions = to_actions(self.history.cells[rows, query_counts - 1])
        return actions[:, None], query_counts[:, None] > 0

    def observe_vector(self, rows: np.ndarray) -> np.ndarray:
        return self.history.observations.take(rows, 0)

    def action_masks(self) -> np.ndarray:
        return self.action_reader.compute_masks(self.history.query_counts)


class GridEpisodes(PlacementEpisodes):
    """The episodes of `GridPatch-v0`. Of `config` they read `max_queries` and `action`."""

    play: GridDynamics

    @override
    def _create_dynamics(self) -> GridDynamics:
        return GridDynamics(self.config, self.count)

    @override
    def _list_info_dtypes(self) -> dict[str, type]:
        return self.play.info_dtypes

    @override
    def get_identity(self) -> SpaceIdentity:
        """A policy sees neither images nor classes, so it runs on any victim."""
        return self.space.get_identity() | {"max_queries": self.play.history.max_queries}


class TabularEpisodes(GridEpisodes):
    """The episodes of `TabularPatch-v0`, which report their regret at the last step.

    Args:
        oracle: from `create_table_oracle(table)`.
    """

    def __init__(self, table: Table, oracle: Oracle, config: EpisodeConfig, count: int = 1) -> None:
        self._table = table
        super().__init__(oracle, DiagramGridSpace(), config, count)

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Return one episode of the default length, on a new oracle."""
        return cls(table, create_table_oracle(table), EpisodeConfig(episode="attack"))

    @override
    def create_batch(self, count: int, **changes: object) -> Self:
        config = copy_config(EpisodeConfig, self.config, **changes)
        return type(self)(self._table, self._oracle, config, count)

    @override
    def _list_info_dtypes(self) -> dict[str, type]:
        return self.play.info_dtypes | {"regret": float}

    @override
    def get_task_info(self) -> dict[str, np.ndarray]:
        victim_indices = self._table.victim_indices[self.task_indices]
        return super().get_task_info() | {"victim_index": victim_indices}

    @override
    def _advance(self, rows: np.ndarray, actions: ArrayLike) -> Transition:
        transition = super()._advance(rows, actions)
        regrets = transition.info["regret"] = np.zeros(len(rows))
        if len(ended_rows := rows[transition.terminated]):
            margins = self.play.history.margins[ended_rows]
            step_regrets = self._table.compute_regrets(self.task_indices[ended_rows], margins)
            regrets[transition.terminated] = step_regrets.mean(1)
        return transition

    @override
    def render(self, row: int) -> np.ndarray:
        """Return the grid's positions, from blue to yellow by their best queried margin."""
        history = self.play.history
        query_count = history.query_counts[row]
        margins = history.margins[row, :query_count]
        image = np.zeros((*GRID_SHAPE[:2], 3), np.uint8)
        actions = to_actions(history.cells[row, margins.argsort()])
        for rank, (grid_row, grid_column, _) in enumerate(actions, start=1):
            level = 255 * rank // query_count
            image[grid_row, grid_column] = (level, level, 255 - level)
        return image.repeat(_RENDERED_CELL_SIDE, 0).repeat(_RENDERED_CELL_SIDE, 1)

"""The queries of grid episodes, and the observations and rewards that follow from them alone."""

import numpy as np

from patch_env.spaces.grid import CELL_COUNT, GRID_SHAPE, to_actions
from patch_env.spaces.space import Fields

MARGIN_SCALE = 4.0
"""A margin m is observed as m / (MARGIN_SCALE + |m|), which is in (-1, 1)."""

_ACTIONS = to_actions(np.arange(CELL_COUNT))
_FRACTIONS = ((_ACTIONS + 1) / GRID_SHAPE).astype(np.float32)
_ONE_HOT = np.hstack([np.eye(size)[_ACTIONS[:, axis]] for axis, size in enumerate(GRID_SHAPE)])
_QUERY_WIDTH = len(GRID_SHAPE) + 1


class GridHistory:
    """`count` episodes of `max_queries` queries each.

    Attributes:
        cells, margins: [count, max_queries], valid up to each episode's query count.
        query_counts: int [count].
        observations: float32 [count, length], with the parts that `fields` names.
    """

    def __init__(self, count: int, max_queries: int) -> None:
        self.max_queries = max_queries
        self.fields = Fields(
            spent=1, best=1, best_action=sum(GRID_SHAPE), queries=_QUERY_WIDTH * max_queries
        )
        self.cells = np.zeros((count, max_queries), np.int64)
        self.margins = np.zeros((count, max_queries))
        self.query_counts = np.zeros(count, np.int64)
        self.observations = np.zeros((count, self.fields.queries.stop), np.float32)
        self._best_margins = np.zeros(count)

    def __len__(self) -> int:
        return len(self.cells)

    def get_queries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells and the margins [count, queries] of episodes that are in lockstep."""
        query_count = self.query_counts.min()
        return self.cells[:, :query_count], self.margins[:, :query_count]

    def restart(self, rows: np.ndarray) -> None:
        for state in (self.query_counts, self.observations, self._best_margins):
            state[rows] = 0

    def record_queries(
        self, rows: np.ndarray, cells: np.ndarray, margins: np.ndarray
    ) -> np.ndarray:
        """Add one query to each of `rows`, and return its reward.

        The reward is the gain in the best margin, from 0 before the first query, times the fraction
        of the episode for which that gain holds. So an episode's return is the mean of its best
        margins so far, of which its regret is a decreasing linear function.
        """
        fields = self.fields
        steps = self.query_counts[rows]
        self.cells[rows, steps] = cells
        self.margins[rows, steps] = margins
        self.query_counts[rows] = steps + 1

        observed_margins = margins / (MARGIN_SCALE + np.abs(margins))
        queries = self.observations[:, fields.queries].reshape(len(self), -1, _QUERY_WIDTH)
        queries[rows, steps] = np.column_stack([_FRACTIONS.take(cells, 0), observed_margins])
        self.observations[rows, fields.spent.start] = (steps + 1) / self.max_queries

        gains = margins - self._best_margins[rows]
        is_best = (gains > 0) | (steps == 0)
        best_rows = rows[is_best]
        self._best_margins[best_rows] = margins[is_best]
        self.observations[best_rows, fields.best.start] = observed_margins[is_best]
        self.observations[best_rows, fields.best_action] = _ONE_HOT.take(cells[is_best], 0)
        return np.where(is_best, gains, 0) * (1 - steps / self.max_queries)

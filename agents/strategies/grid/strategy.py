"""The base of agents that choose grid actions for many episodes at once."""

from collections.abc import Generator
from typing import override

import numpy as np

from patch_env.agents.search import Proposals, Search
from patch_env.agents.strategy import Strategy
from patch_env.episodes.grid_history import GridHistory
from patch_env.spaces.grid import CELL_COUNT, GridSpace, to_actions

_ONLY_ROW = np.zeros(1, np.int64)


class GridStrategy(Strategy):
    """Override `choose_cells`. On a table all tasks then share each step, which is far faster.

    Attributes:
        is_deterministic: if set, one seed's episodes stand for those of every seed.
        max_queries: the length of its episodes. A longer search starts another.
    """

    spaces = (GridSpace,)
    preset = "Grid"
    has_single_queries = True
    is_deterministic = False
    max_queries = CELL_COUNT

    def choose_cells(self, history: GridHistory, rng: np.random.Generator) -> Generator[np.ndarray]:
        """Yield int [episodes] for each step. `history` has each step's margins before the next."""
        raise NotImplementedError

    @override
    def propose(self, search: Search) -> Proposals:
        while not search.over:
            history = GridHistory(1, self.max_queries)
            steps = self.choose_cells(history, search.rng)
            while not search.over and history.query_counts[0] < self.max_queries:
                cells = next(steps)
                scores = yield to_actions(cells)
                history.record_queries(_ONLY_ROW, cells, scores.margin)

"""`fixed_order`: the best blind order of the grid's actions. It reads no scores."""

from collections.abc import Generator
from functools import cache
from typing import override

import numpy as np

from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.agents.strategies.grid.training_tables import (
    describe_training,
    load_training_margins,
)
from patch_env.agents.strategy import AgentSettings
from patch_env.episodes.grid_history import GridHistory

GREEDY_LENGTH = 64
"""After this many cells, the others follow in order of their gain at that point."""


def compute_greedy_order(margins: np.ndarray) -> np.ndarray:
    """Return all cells. Each lowers the mean regret the most, on `margins` [tasks, cells]."""
    scores = (margins - margins.min(1, keepdims=True)) / np.ptp(margins, axis=1, keepdims=True)
    order: list[int] = []
    while True:
        # `scores` holds what the best score so far would be after each cell.
        totals = scores.sum(0)
        totals[order] = -np.inf
        if len(order) == GREEDY_LENGTH:
            return np.concatenate([order, np.argsort(-totals, kind="stable")[:-GREEDY_LENGTH]])
        order.append(int(totals.argmax()))
        np.maximum(scores, scores[:, order[-1:]], out=scores)


@cache
def _load_order() -> np.ndarray:
    return compute_greedy_order(load_training_margins())


class FixedOrder(GridStrategy):
    """Queries the same cells on every task, in the order that is greedy on the training split."""

    is_deterministic = True

    @override
    def choose_cells(self, history: GridHistory, rng: np.random.Generator) -> Generator[np.ndarray]:
        for cell in _load_order():
            yield np.full(len(history), cell)

    @override
    def provenance(self) -> AgentSettings:
        return describe_training()

"""`cmaes`: CMA-ES on the unit cube, each axis of which is binned into an action's integers."""

import numpy as np
from cmaes import CMA

from patch_env.agents.search import Search
from patch_env.agents.strategy import MAX_BATCH_SIZE, Strategy
from patch_env.errors import require_count
from patch_env.objective import Scores

INITIAL_STD = 0.25


class CMAES(Strategy):
    """Maximises the reward (Eq. 6) with the `cmaes` library.

    Args:
        batch: the population size.
    """

    def __init__(self, batch: int = 16) -> None:
        self._batch_size = require_count("batch", batch, MAX_BATCH_SIZE, minimum=4)

    def begin(self, search: Search) -> None:
        mean = np.full(len(search.sizes), 0.5)
        seed = int(search.rng.integers(2**32))
        self._optimiser = CMA(mean, INITIAL_STD, seed=seed, population_size=self._batch_size)

    def ask(self) -> np.ndarray:
        self._points = np.array([self._optimiser.ask() for _ in range(self._batch_size)])
        # Reflect at the cube's faces. The library's own bounds resample, which is slow.
        reflected = np.abs((self._points + 1) % 2 - 1)
        return np.minimum(reflected * self.search.sizes, self.search.sizes - 1).astype(np.int64)

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        self._optimiser.tell(list(zip(self._points, -scores.reward, strict=True)))
        self.converged = self._optimiser.should_stop()

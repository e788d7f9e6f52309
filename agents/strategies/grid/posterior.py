"""A Gaussian process over the grid's cells, conditioned on one more query at each step.

The notation is that of `strategies/gaussian_process.py`, which conditions on all queries at once.
"""

import torch
from torch import Tensor

OFFSET_VARIANCE = 30.0
"""Added to every covariance, since the level of a task's margins is unknown."""


class IncrementalPosterior:
    """What the queried cells of `count` episodes imply, whatever their margins are.

    Args:
        prior_variance: [cells].
        noise: the variance that each query has in addition.

    Attributes:
        variance: [count, cells], the posterior's.
    """

    def __init__(
        self, prior_variance: Tensor, noise: Tensor | float, count: int, max_queries: int
    ) -> None:
        self.variance = prior_variance.repeat(count, 1)
        self._noise = noise
        self._query_count = 0
        self._whitened = torch.empty(count, max_queries, len(prior_variance))
        self._whitening = torch.zeros(count, max_queries, max_queries)

    @property
    def whitened_covariance(self) -> Tensor:
        """[count, queries, cells]: the covariance of the queries with every cell, whitened."""
        return self._whitened[:, : self._query_count]

    @property
    def whitening(self) -> Tensor:
        """[count, queries, queries]: the inverse of L."""
        return self._whitening[:, : self._query_count, : self._query_count]

    def add_queries(self, cells: Tensor, covariance: Tensor) -> None:
        """Extend L by a row, for `cells` [count] with the prior `covariance` [count, cells]."""
        episodes = torch.arange(len(cells))
        factor_row = self.whitened_covariance[episodes, :, cells][:, None]
        residual = covariance - (factor_row @ self.whitened_covariance)[:, 0]
        pivot = (residual[episodes, cells].clamp(min=0) + self._noise).sqrt()[:, None]
        index = self._query_count
        self._whitening[:, index, :index] = -(factor_row @ self.whitening)[:, 0] / pivot
        self._whitening[:, index, index : index + 1] = 1 / pivot
        self._whitened[:, index] = residual / pivot
        self.variance -= self._whitened[:, index].square()
        self._query_count += 1

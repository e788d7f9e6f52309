"""`gaussian_process`: expected improvement, under the training tables' mean and covariance."""

import math
from collections.abc import Generator
from functools import cache
from typing import override

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.strategies.grid.posterior import OFFSET_VARIANCE, IncrementalPosterior
from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.agents.strategies.grid.training_tables import (
    describe_training,
    load_training_margins,
)
from patch_env.agents.strategy import AgentSettings
from patch_env.episodes.grid_history import GridHistory

NOISE_VARIANCE = 0.02

SCALE_PRIOR = 0.1
"""A squared margin that is added to the queries' own, so that equal margins have a scale."""


@cache
def _fit_prior() -> tuple[Tensor, Tensor]:
    """Return the mean [cells] and covariance [cells, cells] of standardised training margins."""
    margins = torch.from_numpy(load_training_margins()).double()
    standardised = (margins - margins.mean(1, keepdim=True)) / margins.std(1, keepdim=True)
    return standardised.mean(0).float(), standardised.T.cov().float() + OFFSET_VARIANCE


def _standardise_margins(margins: Tensor, prior_mean: Tensor, whitening: Tensor) -> Tensor:
    """Return `margins` [episodes, queries] in the prior's units, by their most likely scale.

    With whitened margins u and prior means v, the factor s maximises n ln s - |s u - v|^2 / 2.
    """
    level = prior_mean.mean(1, keepdim=True)
    centred = margins - margins.mean(1, keepdim=True)
    u, v = (whitening @ torch.stack([centred, prior_mean - level], dim=2)).unbind(2)
    squared_norm = u.square().sum(1, keepdim=True) + SCALE_PRIOR
    product = (u * v).sum(1, keepdim=True)
    root = (product**2 + 4 * squared_norm * margins.shape[1]).sqrt()
    return level + centred * (product + root) / (2 * squared_norm)


def _compute_expected_improvement(gap: Tensor, variance: Tensor) -> Tensor:
    """`gap` is the posterior mean less the best value so far."""
    deviation = variance.clamp(min=1e-4).sqrt()
    z = gap / deviation
    density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    return deviation * (z * torch.special.ndtr(z) + density)


class EmpiricalProcess(GridStrategy):
    """Bayesian optimisation, with a prior that is the training split's own distribution."""

    is_deterministic = True

    @override
    def choose_cells(self, history: GridHistory, rng: np.random.Generator) -> Generator[np.ndarray]:
        mean, covariance = _fit_prior()
        posterior = IncrementalPosterior(
            covariance.diagonal(), NOISE_VARIANCE, len(history), history.max_queries
        )
        next_cells = mean.argmax().repeat(len(history))
        while True:
            yield next_cells.numpy()
            posterior.add_queries(next_cells, covariance[next_cells])
            cells, margins = map(torch.from_numpy, history.get_queries())
            values = _standardise_margins(margins.float(), mean[cells], posterior.whitening)
            residuals = posterior.whitening @ (values - mean[cells])[..., None]
            posterior_mean = mean + (residuals.mT @ posterior.whitened_covariance)[:, 0]
            gap = posterior_mean - values.amax(1, keepdim=True)
            improvement = _compute_expected_improvement(gap, posterior.variance)
            next_cells = improvement.scatter_(1, cells, -math.inf).argmax(1)

    @override
    def provenance(self) -> AgentSettings:
        return describe_training()

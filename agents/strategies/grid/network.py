"""The grid policy: a Gaussian process and an acquisition function, all learned from rewards.

The kernel has the grid's structure: a sum of products of a kernel over positions and one over
textures, with parameters that are shared between left and right. One small network warps the
margins, and another weighs the posterior's mean against its deviation.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from patch_env.agents.strategies.gaussian_process import WhitenedObservations
from patch_env.agents.strategies.grid.posterior import OFFSET_VARIANCE, IncrementalPosterior
from patch_env.episodes.config import DEFAULT_MAX_QUERIES
from patch_env.episodes.grid_history import GridHistory
from patch_env.spaces.grid import GRID_SHAPE

INITIAL_LENGTH_SCALES = (3.0, 1.5, 0.7)
"""In grid steps, one for each term of the kernel."""

INITIAL_INVERSE_TEMPERATURE = 3.0
QUERIED_LOGIT = -1e4
"""Added to the logit of a cell that has been queried."""

_ROW_COUNT, _COLUMN_COUNT, _TEXTURE_COUNT = GRID_SHAPE
_POSITIONS = torch.cartesian_prod(torch.arange(_ROW_COUNT), torch.arange(_COLUMN_COUNT)).float()
_SQUARED_DISTANCES = (_POSITIONS[:, None] - _POSITIONS).square().sum(2)


def create_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    """Return a network with two hidden layers, whose output starts at 0."""
    output_layer = nn.Linear(hidden_size, output_size)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    return nn.Sequential(
        nn.Linear(input_size, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(),
        output_layer,
    )


def _add_mirror_image(left_half: Tensor) -> Tensor:
    """Return [..., positions] from [..., rows, columns / 2]."""
    return torch.cat([left_half, left_half.flip(-1)], -1).flatten(-2)


class GridPrior(NamedTuple):
    """The process before any query.

    Attributes:
        mean, variance: [cells].
        position_kernels: [positions, positions, terms].
        texture_kernels: [textures, terms, textures].
    """

    mean: Tensor
    variance: Tensor
    noise: Tensor
    position_kernels: Tensor
    texture_kernels: Tensor

    def compute_covariance(self, cells: Tensor) -> Tensor:
        """Return [..., all cells]: the covariance of each of `cells` [...] with every cell."""
        positions = self.position_kernels[cells // _TEXTURE_COUNT]
        return (positions @ self.texture_kernels[cells % _TEXTURE_COUNT]).flatten(-2)


class GridKernel(nn.Module):
    """The parameters of a `GridPrior`. They start with no preference for any cell."""

    def __init__(self) -> None:
        super().__init__()
        term_count = len(INITIAL_LENGTH_SCALES)
        half_shape = (_ROW_COUNT, _COLUMN_COUNT // 2)
        factors = torch.cat([torch.eye(_TEXTURE_COUNT), torch.ones(_TEXTURE_COUNT, 1)], 1)
        self.position_means = nn.Parameter(torch.zeros(half_shape))
        self.texture_means = nn.Parameter(torch.zeros(_TEXTURE_COUNT))
        self.log_length_scales = nn.Parameter(torch.tensor(INITIAL_LENGTH_SCALES).log())
        self.log_amplitudes = nn.Parameter(torch.zeros(term_count, *half_shape))
        self.texture_factors = nn.Parameter(0.4 * factors.repeat(term_count, 1, 1))
        self.log_noise = nn.Parameter(torch.tensor(-2.0))

    def forward(self) -> GridPrior:
        exponents = _SQUARED_DISTANCES / (2 * (2 * self.log_length_scales[:, None, None]).exp())
        amplitudes = _add_mirror_image(self.log_amplitudes).exp()
        # The clamp avoids denormal numbers, which are many times slower.
        positions = amplitudes[:, :, None] * amplitudes[:, None] * (-exponents.clamp(max=20)).exp()
        textures = self.texture_factors @ self.texture_factors.mT
        positions = torch.cat([positions, torch.full_like(positions[:1], OFFSET_VARIANCE)])
        textures = torch.cat([textures, torch.ones_like(textures[:1])])
        return GridPrior(
            mean=(_add_mirror_image(self.position_means)[:, None] + self.texture_means).flatten(),
            variance=torch.einsum("kpp,ktt->pt", positions, textures).flatten(),
            noise=self.log_noise.exp() + 0.01,
            position_kernels=positions.permute(1, 2, 0).contiguous(),
            texture_kernels=textures.transpose(0, 1).contiguous(),
        )


class GridNetwork(nn.Module):
    """From the queries so far to a logit for each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel = GridKernel()
        self.warp = create_mlp(5, 16, 1)
        self.acquisition = create_mlp(4, 24, 3)

    def forward(self, cells: Tensor, margins: Tensor) -> Tensor:
        """Return the logits [episodes, queries + 1, cells] before each query, and after the last.

        Args:
            cells, margins: [episodes, queries].
        """
        prior = self.kernel()
        query_count = cells.shape[1]
        identity = torch.eye(query_count)
        covariance = prior.compute_covariance(cells)
        gram = covariance.gather(2, cells[:, None].expand(-1, query_count, -1))
        observations = WhitenedObservations(gram + prior.noise * identity, margins)
        whitening = observations.apply_whitening(identity)
        whitened_covariance = whitening @ covariance
        # L is triangular, so its first t rows are those of the first t queries alone.
        is_known = torch.ones(query_count + 1, query_count).tril(-1)
        variance = prior.variance - is_known @ whitened_covariance.square()
        return self._compute_logits(
            prior, cells, margins, is_known, whitening, whitened_covariance, variance
        )

    def _compute_logits(
        self,
        prior: GridPrior,
        cells: Tensor,
        margins: Tensor,
        is_known: Tensor,
        whitening: Tensor,
        whitened_covariance: Tensor,
        variance: Tensor,
    ) -> Tensor:
        """Return [episodes, steps, cells].

        Args:
            is_known: [steps, queries], 1 for each query that precedes the step, or else 0.
            whitening, whitened_covariance: as in `IncrementalPosterior`.
            variance: [episodes, steps, cells], the posterior's at each step.
        """
        known_counts = is_known.sum(1, keepdim=True)
        divisors = known_counts.clamp(min=1)
        margins = margins[:, None] * is_known
        deviations = (margins - margins.sum(2, keepdim=True) / divisors) * is_known
        scale = (deviations.square().sum(2, keepdim=True) / divisors + 1e-4).sqrt()
        scores = deviations / scale
        best_score = nn.functional.pad(scores, (1, 0)).amax(2, keepdim=True)
        spent = (known_counts / DEFAULT_MAX_QUERIES).clamp(max=1)
        summary = [2 * spent, best_score / 2, scale.log() / 2]

        query_features = torch.broadcast_tensors(scores, (scores - best_score).exp(), *summary)
        values = scores + self.warp(torch.stack(query_features, -1))[..., 0]
        residuals = (values - prior.mean[cells][:, None]) @ whitening.mT * is_known

        step_features = torch.cat(torch.broadcast_tensors(1 / divisors, *summary), -1)
        log_sharpness, exploration_weight, prior_weight = self.acquisition(step_features).split(
            1, -1
        )
        sharpness = INITIAL_INVERSE_TEMPERATURE * log_sharpness.exp()
        variance = variance - OFFSET_VARIANCE * (known_counts == 0)
        logits = (sharpness * residuals) @ whitened_covariance
        logits = logits.addcmul(
            sharpness * (1 + exploration_weight), variance.clamp(min=1e-3).sqrt()
        )
        logits = logits.addcmul(sharpness * (1 + prior_weight), prior.mean)
        queried_cells = cells[:, None].expand(-1, len(is_known), -1)
        penalties = (QUERIED_LOGIT * is_known).expand(len(cells), -1, -1)
        return logits.scatter_add_(2, queried_cells, penalties)

    @torch.no_grad()
    def choose_cells(
        self, history: GridHistory, rng: np.random.Generator | None
    ) -> Generator[np.ndarray]:
        """As `GridStrategy.choose_cells`: sampled with `rng` or, without one, the most likely."""
        prior = self.kernel()
        posterior = IncrementalPosterior(
            prior.variance, prior.noise, len(history), history.max_queries
        )
        while True:
            cells, margins = map(torch.from_numpy, history.get_queries())
            logits = self._compute_logits(
                prior,
                cells,
                margins.float(),
                torch.ones(1, cells.shape[1]),
                posterior.whitening,
                posterior.whitened_covariance,
                posterior.variance[:, None],
            )[:, 0]
            next_cells = logits.argmax(1) if rng is None else _sample_cells(logits, rng)
            yield next_cells.numpy()
            posterior.add_queries(next_cells, prior.compute_covariance(next_cells))


def _sample_cells(logits: Tensor, rng: np.random.Generator) -> Tensor:
    """Invert the cumulative distribution, which is far faster than `torch.multinomial`."""
    cumulative = logits.softmax(1).cumsum(1)
    quantiles = torch.from_numpy(1 - rng.random((len(logits), 1), np.float32))
    return torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])[:, 0]

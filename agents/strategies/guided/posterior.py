"""The posterior of `guided`, and its acquisition rule: a batched upper confidence bound."""

import numpy as np
import torch

from patch_env.agents.strategies.gaussian_process import (
    WhitenedObservations,
    compute_posterior_update,
)
from patch_env.agents.strategies.guided.kernel import NOISE_VARIANCE, TextureKernel


class Posterior:
    """A Gaussian process conditioned on scored points.

    Args:
        points: float32 [observed, 6], with the columns of `POINT_FIELDS`.
        residuals: [observed], their standardised scores less the prior mean.
    """

    def __init__(self, kernel: TextureKernel, points: np.ndarray, residuals: np.ndarray) -> None:
        self._kernel = kernel
        self._points = points
        noise = NOISE_VARIANCE * np.eye(len(points), dtype=np.float32)
        self._observations = WhitenedObservations(
            torch.from_numpy(kernel.compute_covariance(points, points) + noise),
            torch.from_numpy(residuals.astype(np.float32)),
        )

    def select_batch(
        self,
        candidates: np.ndarray,
        prior_mean: np.ndarray,
        batch_size: int,
        exploration_weight: float,
    ) -> list[int]:
        """Return the indices of `batch_size` candidates, chosen greedily by upper confidence bound.

        The bound is the mean plus `exploration_weight` standard deviations. Each choice reduces
        the variance of similar candidates as if it had been scored, which diversifies the batch.

        Args:
            candidates: points, float32 [count, 6].
            prior_mean: [count], of their standardised scores.
        """
        compute_covariance = self._kernel.compute_covariance
        cross_covariance = torch.from_numpy(compute_covariance(self._points, candidates))
        whitened = self._observations.apply_whitening(cross_covariance).numpy()
        mean_shift, explained_variance = compute_posterior_update(
            whitened, self._observations.residuals.numpy()
        )
        mean = prior_mean + mean_shift
        # The kernel is stationary, so all candidates have the same prior variance.
        prior_variance = compute_covariance(candidates[:1], candidates[:1]).item()
        variance = prior_variance - explained_variance

        selected_indices = []
        for _ in range(batch_size):
            index = int((mean + exploration_weight * np.sqrt(variance.clip(0))).argmax())
            selected_indices.append(index)
            is_duplicate = (candidates == candidates[index]).all(1)
            mean[is_duplicate] = -np.inf
            # A rank-one update, which adds the selected point to the Cholesky factorisation.
            posterior_covariance = compute_covariance(candidates[[index]], candidates)[0]
            posterior_covariance -= np.einsum("p,pc->c", whitened[:, index], whitened)
            whitened_row = posterior_covariance / np.sqrt(max(variance[index], 0) + NOISE_VARIANCE)
            whitened = np.vstack([whitened, whitened_row])
            variance = variance - whitened_row**2
        return selected_indices

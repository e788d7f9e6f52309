"""Gaussian-process conditioning, for any kernel. `guided` and `learned` both use it.

The notation is that of Rasmussen and Williams, Algorithm 2.1: K is the covariance of the observed
values, noise included; L is its Cholesky factor; and r is the observed values less their prior
mean. To whiten a matrix is to multiply it by the inverse of L.
"""

import numpy as np
import torch
from torch import Tensor


class WhitenedObservations:
    """Observed values, factorised once for any number of predictions.

    This uses torch, since the threads of NumPy's linear algebra would compete with the victim's.

    Args:
        covariance: K, [..., observed, observed]. It is factorised in its own dtype.
        residuals: r, [..., observed]. All later arithmetic is in its dtype.

    Attributes:
        residuals: r whitened, [..., observed, 1].
    """

    def __init__(self, covariance: Tensor, residuals: Tensor) -> None:
        self._cholesky_factor = torch.linalg.cholesky(covariance).to(residuals.dtype)
        self.residuals = self.apply_whitening(residuals[..., None])

    def apply_whitening(self, columns: Tensor) -> Tensor:
        """Solve L x = `columns`, [..., observed, count]."""
        return torch.linalg.solve_triangular(self._cholesky_factor, columns, upper=False)

    def compute_squared_distance(self) -> Tensor:
        """Return the squared Mahalanobis distance of the observations from the prior mean."""
        return self.residuals.square().sum((-2, -1))

    def compute_half_log_determinant(self) -> Tensor:
        """Return ln det(K) / 2."""
        return self._cholesky_factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def compute_posterior_update[Array: (np.ndarray, Tensor)](
    whitened_cross_covariance: Array, whitened_residuals: Array
) -> tuple[Array, Array]:
    """Return what the observations add to each test point's mean and remove from its variance.

    Args:
        whitened_cross_covariance: [..., observed, test points].
        whitened_residuals: [..., observed, 1].

    Returns:
        The mean shift and the explained variance, each [..., test points].
    """
    mean_shift = (whitened_cross_covariance * whitened_residuals).sum(-2)
    explained_variance = (whitened_cross_covariance**2).sum(-2)
    return mean_shift, explained_variance

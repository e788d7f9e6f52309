"""The Student-t process over the margins of layouts: its likelihood and its posterior.

It is a Gaussian process with an unknown scale (Shah et al., 2014), so the posterior's variance
grows when the victim's margins are further from the prior mean than the kernel predicts.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patch_env.agents.strategies.gaussian_process import (
    WhitenedObservations,
    compute_posterior_update,
)

JITTER = 0.003
"""Added to the observations' variance, so that their covariance is always positive definite."""

MIN_VARIANCE = 1e-4


class Hyperparameters[Value](NamedTuple):
    """The prior's positive scalars. Stored priors hold their logarithms in this order."""

    clean_margin_std: Value
    gain_scale_variance: Value  # For a factor on all gains, which depends on victim and image.
    position_variance: Value
    smooth_position_variance: Value
    texture_variance: Value
    position_texture_variance: Value
    alignment_variance: Value  # For the effect of a texture's offset in the image.
    noise_variance: Value
    # Length scales are in patch sides.
    position_length_scale: Value
    smooth_position_length_scale: Value
    position_texture_length_scale: Value
    alignment_length_scale: Value
    pair_length_scale: Value
    visibility_exponent: Value  # A patch's weight is its visible fraction ** (1 + this).
    saturation_exponent: Value  # A layout's weights are divided by their sum ** this.
    degrees_of_freedom: Value
    mean_gain: Value  # The margin that an average patch adds.


@dataclass(frozen=True)
class MarginProcess:
    """The joint prior over the margins of some layouts on each of a batch of images.

    Attributes:
        mean: [images, layouts].
        gains: [images, layouts], what the patches add to the mean, in units of `mean_gain`.
        patch_variance: [images, layouts], of the sum of the patches' random effects.
        patch_covariance: [images, layouts, observed], of that sum with the first layouts' sums.
    """

    mean: Tensor
    gains: Tensor
    patch_variance: Tensor
    patch_covariance: Tensor
    hyperparameters: Hyperparameters[Tensor]

    def compute_negative_log_likelihood(self, margins: Tensor) -> Tensor:
        """Return the joint value [images] for `margins` [images, layouts], per layout."""
        count = margins.shape[1]
        degrees = self.hyperparameters.degrees_of_freedom
        observations = self._make_observations(self._compute_covariance(count), margins - self.mean)
        squared_distance = observations.compute_squared_distance()
        log_scale = (
            observations.compute_half_log_determinant() + count / 2 * (degrees * math.pi).log()
        )
        log_gamma_ratio = torch.lgamma(degrees / 2) - torch.lgamma((degrees + count) / 2)
        data_term = (degrees + count) / 2 * (squared_distance / degrees).log1p()
        return (log_scale + log_gamma_ratio + data_term) / count

    def compute_posterior(self, margins: Tensor, is_observed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the scale [images, layouts] of each margin's t distribution.

        Args:
            margins: [images, observed], the margins of the first `observed` layouts.
            is_observed: bool [images, observed], false for layouts that only pad an image's row.
        """
        count = margins.shape[1]
        parameters = self.hyperparameters
        # Padding is independent of every layout, and its residual is 0.
        covariance = self._compute_covariance(count) * is_observed[:, None]
        observations = self._make_observations(
            covariance[:, :count] * is_observed[..., None],
            (margins - self.mean[:, :count]) * is_observed,
        )
        mean_shift, explained_variance = compute_posterior_update(
            observations.apply_whitening(covariance.mT), observations.residuals
        )
        variance = self.patch_variance + parameters.clean_margin_std**2
        variance += (
            parameters.gain_scale_variance * self.gains**2
            + parameters.noise_variance
            - explained_variance
        )
        degrees = parameters.degrees_of_freedom
        squared_distance = observations.compute_squared_distance()[:, None]
        variance_factor = (degrees + squared_distance) / (degrees + is_observed.sum(1, True))
        return self.mean + mean_shift, (variance_factor * variance.clamp(min=MIN_VARIANCE)).sqrt()

    def _compute_covariance(self, count: int) -> Tensor:
        """Return [images, layouts, count]: the covariance with the first `count` layouts."""
        parameters = self.hyperparameters
        scaled_gains = parameters.gain_scale_variance * self.gains[:, None, :count]
        gain_term = self.gains[..., None] * scaled_gains
        return self.patch_covariance[..., :count] + gain_term + parameters.clean_margin_std**2

    def _make_observations(self, covariance: Tensor, residuals: Tensor) -> WhitenedObservations:
        """Factorise `covariance` [images, observed, observed] in float64, with noise added."""
        identity = torch.eye(residuals.shape[1], dtype=torch.float64)
        noise = (self.hyperparameters.noise_variance + JITTER) * identity
        return WhitenedObservations(covariance + noise, residuals)

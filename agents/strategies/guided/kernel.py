"""The Gaussian-process kernel of `guided`: the covariance between the scores of texture patches.

It is a sum of terms for the position, the texture, the crop and their interactions, so that one
query is informative about other patches that have any of these in common with it.
"""

from dataclasses import dataclass

import numpy as np

from patch_env.spaces.space import Fields

POINT_FIELDS = Fields(position=2, texture=1, crop=2, search_index=1)
"""The columns of a point: a texture action, then the index of the search that scored it."""

# The hyperparameters are rounded from marginal-likelihood fits to attacks on the tuning images.
# Variances are in units of the variance of one search's scores.
POSITION_VARIANCE = 0.45
CROP_VARIANCE = 0.08
POSITION_CROP_VARIANCE = 0.22
ALIGNMENT_VARIANCE = 0.15
NOISE_VARIANCE = 0.02
# A targeted attack's textures are all of one class, so they differ less.
TARGETED_TEXTURE_VARIANCE = 0.03
UNTARGETED_TEXTURE_VARIANCE = 0.5

# In patch sides.
POSITION_LENGTH_SCALE = 0.8
CROP_LENGTH_SCALE = 0.37

ALIGNMENT_LENGTH_SCALE = 2
"""In pixels: strided layers are sensitive to a texture's offset from their sampling grid."""

CROSS_SEARCH_CORRELATION = 0.15
"""The correlation between a position's effect before and after another patch is committed."""


def _compute_correlation(
    row_offsets: np.ndarray, column_offsets: np.ndarray, length_scale: float
) -> np.ndarray:
    """The exponential kernel. Scores are not smooth: even a shift of one pixel changes them."""
    distances = np.sqrt(row_offsets * row_offsets + column_offsets * column_offsets)
    return np.exp(distances / -length_scale)


@dataclass(frozen=True)
class TextureKernel:
    """The kernel for square patches of `patch_side` pixels."""

    patch_side: int
    targeted: bool

    def compute_covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return float32 [n, m], without noise, for the points `first` [n, 6], `second` [m, 6]."""
        fields = POINT_FIELDS
        row_offsets, column_offsets = (
            first[:, fields.position].T[:, :, None] - second[:, fields.position].T[:, None]
        )
        is_same_search = first[:, fields.search_index] == second[:, fields.search_index].T
        position_correlation = _compute_correlation(
            row_offsets, column_offsets, POSITION_LENGTH_SCALE * self.patch_side
        )
        position_correlation *= np.where(
            is_same_search, np.float32(1), np.float32(CROSS_SEARCH_CORRELATION)
        )
        # The second term gives each search an unknown constant offset, of unit variance.
        covariance = POSITION_VARIANCE * position_correlation + is_same_search

        # The other terms are zero unless both points have the same texture.
        pairs = np.nonzero(first[:, fields.texture] == second[:, fields.texture].T)
        first_indices, second_indices = pairs
        crop_row_offsets, crop_column_offsets = (
            first[first_indices, fields.crop] - second[second_indices, fields.crop]
        ).T
        crop_correlation = _compute_correlation(
            crop_row_offsets, crop_column_offsets, CROP_LENGTH_SCALE * self.patch_side
        )
        # If a patch and its crop move by the same offset, the texture stays fixed in the image.
        alignment_correlation = _compute_correlation(
            row_offsets[pairs] - crop_row_offsets,
            column_offsets[pairs] - crop_column_offsets,
            ALIGNMENT_LENGTH_SCALE,
        )
        interaction = (
            POSITION_CROP_VARIANCE * position_correlation[pairs]
            + ALIGNMENT_VARIANCE * alignment_correlation * is_same_search[pairs]
        )
        texture_variance = (
            TARGETED_TEXTURE_VARIANCE if self.targeted else UNTARGETED_TEXTURE_VARIANCE
        )
        covariance[pairs] += texture_variance + crop_correlation * (CROP_VARIANCE + interaction)
        return covariance

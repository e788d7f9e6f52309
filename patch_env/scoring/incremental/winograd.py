"""Winograd's F(4 x 4, 3 x 3): a 3 x 3 convolution in a quarter of the multiplications.

Its transforms are weighted sums of a few rows of channels, one axis at a time. `embedding_bag`
gathers and sums in one pass, in half the time of a gather and a matrix product.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patch_env.scoring.incremental.activations import as_maps, as_rows
from patch_env.scoring.incremental.kernels import Kernel
from patch_env.scoring.incremental.regions import TILE_SIDE

INTERPOLATION_POINTS = (1, 0, -1, 0.5, -2)
"""Infinity is the sixth point. These have less rounding error than the usual 0, +-1, +-2."""

VALUES_PER_CHUNK = 2**19
"""Tiles are processed in chunks of about this many values, to stay in the processor's cache."""

INPUT_TILE_SIDE = TILE_SIDE + 2


def _build_evaluation_matrix(coefficient_count: int) -> np.ndarray:
    """Return [6, coefficient_count], which evaluates a polynomial at the interpolation points."""
    finite_rows = np.vander(INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


class _SparseTransform:
    """Multiplies the rows of each tile by a sparse `matrix` [outputs, inputs]."""

    def __init__(self, matrix: np.ndarray) -> None:
        output_count, self._input_count = matrix.shape
        output_indices, self._input_indices = np.nonzero(np.abs(matrix) > 1e-9)
        self._weights = matrix[output_indices, self._input_indices].astype(np.float32)
        self._offsets = output_indices.searchsorted(range(output_count))
        self._get_bags = lru_cache(64)(self._build_bags)

    def _build_bags(self, tile_count: int) -> list[Tensor]:
        """Return the indices, offsets and weights of `embedding_bag`, for consecutive tiles."""
        tiles = np.arange(tile_count)[:, None]
        indices = (tiles * self._input_count + self._input_indices).astype(np.int32)
        offsets = (tiles * len(self._input_indices) + self._offsets).astype(np.int32)
        weights = np.tile(self._weights, tile_count)
        return [torch.from_numpy(array.ravel()) for array in (indices, offsets, weights)]

    def __call__(self, rows: Tensor, taps: np.ndarray | None = None) -> Tensor:
        """Transform the tiles `rows[taps]`, for `taps` [tiles, inputs]; by default, all `rows`."""
        tile_count = len(rows) // self._input_count if taps is None else len(taps)
        indices, offsets, weights = self._get_bags(tile_count)
        if taps is not None:
            indices = torch.from_numpy(taps.take(self._input_indices, 1).ravel())
        return functional.embedding_bag(
            indices, rows, offsets, mode="sum", per_sample_weights=weights
        )


_INPUT_MATRIX = np.linalg.inv(_build_evaluation_matrix(INPUT_TILE_SIDE)).T
_OUTPUT_MATRIX = _build_evaluation_matrix(TILE_SIDE).T
_INPUT_VERTICAL = _SparseTransform(np.kron(_INPUT_MATRIX, np.eye(INPUT_TILE_SIDE)))
_INPUT_HORIZONTAL = _SparseTransform(np.kron(np.eye(INPUT_TILE_SIDE), _INPUT_MATRIX))
_OUTPUT_VERTICAL = _SparseTransform(np.kron(_OUTPUT_MATRIX, np.eye(INPUT_TILE_SIDE)))
_OUTPUT_HORIZONTAL = _SparseTransform(np.kron(np.eye(TILE_SIDE), _OUTPUT_MATRIX))


class Winograd:
    """A 3 x 3 convolution with `weight` [outputs, inputs, 3, 3], in the Winograd domain."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        point_count = INPUT_TILE_SIDE**2
        evaluation = _build_evaluation_matrix(3)
        weight_transform = torch.from_numpy(np.kron(evaluation, evaluation))
        weights = torch.einsum("pk,oik->poi", weight_transform, weight.flatten(2).double())
        # The product at the point (1, 1) is added to every output once, so the bias goes there.
        biases = torch.cat([bias, bias.new_zeros((point_count - 1) * len(bias))])
        # One group for each point.
        self._kernel = Kernel(
            weights.float().flatten(0, 1)[..., None, None], biases, groups=point_count
        )
        self._output_channel_count = len(bias)
        self._tiles_per_chunk = max(128, VALUES_PER_CHUNK // (point_count * weight.shape[1]))

    def __call__(self, table: Tensor, taps: np.ndarray) -> Tensor:
        """Return [tiles * 16, channels], for tiles whose 6 x 6 inputs are `table[taps]`."""
        chunk_count = max(1, round(len(taps) / self._tiles_per_chunk))
        chunk_size = math.ceil(len(taps) / chunk_count)
        outputs = []
        for start in range(0, len(taps), chunk_size):
            tiles = _INPUT_HORIZONTAL(_INPUT_VERTICAL(table, taps[start : start + chunk_size]))
            tiles = tiles.view(-1, INPUT_TILE_SIDE**2 * table.shape[1])
            products = as_rows(self._kernel(as_maps(tiles))).view(-1, self._output_channel_count)
            outputs.append(_OUTPUT_HORIZONTAL(_OUTPUT_VERTICAL(products)))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

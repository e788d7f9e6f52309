"""The changed positions of a feature map, and the indices that gather them. All of it is NumPy."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache, wraps
from typing import NamedTuple, cast

import numpy as np

Pair = tuple[int, int]
Slices = tuple[slice, ...]

TILE_SIDE = 4
"""The side of the square of outputs that Winograd's method computes together."""


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pooling, as (rows, columns) pairs."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    output_size: Pair


class GatherIndices(NamedTuple):
    """Indices for a table of the changed rows, then the halo rows, then one row of padding.

    Attributes:
        halo: the activation cache's rows for the unchanged positions that the windows read.
        taps: int [windows, kernel height * kernel width], the table's row for each kernel tap.
    """

    halo: np.ndarray
    taps: np.ndarray


def _pad_to_bucket(values: np.ndarray, min_step: int) -> np.ndarray:
    """Repeat the last value up to a rounder length: oneDNN compiles a kernel for each row count."""
    step = max(1 << max(len(values).bit_length() - 5, 0), min_step)
    return np.concatenate([values, values[-1:].repeat(-len(values) % step)])


def _memoize[Method: Callable[..., object]](method: Method) -> Method:
    """Cache results on the region, so that a stationary patch, as in LaVAN, is indexed once."""

    @wraps(method)
    def call_memoized(self: Region, *arguments: Hashable) -> object:
        key = (method, *arguments)
        if key not in self._memo:
            self._memo[key] = method(self, *arguments)
        return self._memo[key]

    return cast(Method, call_memoized)


class Region:
    """The changed positions of one feature map, over a batch of candidates.

    A layer stores one row of channels for each entry of `positions`. A region that grew from
    `inner` lists that region's positions first, so that widening a residual is a contiguous copy.

    Attributes:
        mask: bool [batch, height, width].
        slots: int [batch], the slot of each candidate's base image in the activation cache.
        count: the number of changed positions.
        positions: flat indices into `mask`. Those after the first `count` repeat the last one.
        changed_fraction: `count` as a fraction of all positions.
    """

    def __init__(self, mask: np.ndarray, slots: np.ndarray, inner: Region | None = None) -> None:
        self.mask = mask
        self.slots = slots
        positions = np.flatnonzero(mask if inner is None else mask > inner.mask)
        if inner is not None:
            positions = np.concatenate([inner.positions[: inner.count], positions])
        self.count: int = len(positions)
        self.positions: np.ndarray = _pad_to_bucket(positions, 6)
        self.changed_fraction = self.count / mask.size
        self._memo: dict[tuple, object] = {}

    @staticmethod
    @lru_cache(32)
    def create_full(batch_size: int, height: int, width: int) -> Region:
        """Return the region of all positions."""
        return Region(np.ones((batch_size, height, width), bool), np.zeros(batch_size, np.int64))

    @cached_property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """The candidate, row and column of each of `positions`."""
        return np.unravel_index(self.positions, self.mask.shape)

    @cached_property
    def cache_rows(self) -> np.ndarray:
        """The rows of the activation cache that hold the base images' values at `positions`."""
        return self._map_to_cache_rows(self.positions)

    def _map_to_cache_rows(self, positions: np.ndarray) -> np.ndarray:
        map_size = self.mask[0].size
        candidates = positions // map_size
        return positions + (self.slots[candidates] - candidates) * map_size

    @cached_property
    def _row_by_position(self) -> np.ndarray:
        """Each position's row, or `count` if it is unchanged. The last entry is for padding."""
        rows = np.full(self.mask.size + 1, self.count, np.int32)
        rows[self.positions[: self.count]] = np.arange(self.count)
        return rows

    @_memoize
    def propagate(self, window: Window) -> Region:
        """Return the outputs of `window` that read a changed position."""
        mask = self.mask
        for axis in (0, 1):
            shape = list(mask.shape)
            shape[axis + 1] = window.output_size[axis]
            output_mask = np.zeros(shape, bool)
            for outputs, inputs in _list_tap_slices(window, axis, mask.shape[axis + 1]):
                output_mask[outputs] |= mask[inputs]
            mask = output_mask
        is_superset = mask.shape == self.mask.shape and not (self.mask > mask).any()
        return Region(mask, self.slots, self if is_superset else None)

    def merge(self, other: Region) -> Region:
        """Return the union, which is the larger region itself if that contains the smaller."""
        smaller, larger = sorted((other, self), key=lambda region: region.count)
        if smaller is larger or not (smaller.mask > larger.mask).any():
            return larger
        return Region(smaller.mask | larger.mask, self.slots, larger)

    def find_rows_in(self, outer: Region) -> np.ndarray | None:
        """Return the row in `outer` of each row of this region; None if they are its first rows."""
        positions = self.positions[: self.count]
        if np.array_equal(positions, outer.positions[: self.count]):
            return None
        return outer._row_by_position[positions]

    def _find_tap_positions(
        self, outputs: tuple[np.ndarray, ...], window: Window, extra_taps: int = 0
    ) -> np.ndarray:
        """Return int [windows, taps]: the positions that `outputs` read, or -1 for padding.

        Args:
            outputs: the candidate, row and column of each output.
            extra_taps: enlarges the kernel by this many taps along each axis.
        """
        position_grid, tap_offsets = _build_position_grid(self.mask.shape, window, extra_taps)
        candidate, row, column = outputs
        _, height, width = position_grid.shape
        starts = (candidate * height + row * window.stride[0]) * width + column * window.stride[1]
        return position_grid.take(starts[:, None] + tap_offsets)

    def _build_gather_indices(self, tap_positions: np.ndarray) -> GatherIndices:
        is_read = np.zeros(self.mask.size + 1, bool)
        is_read[tap_positions] = True
        halo = np.flatnonzero(is_read[:-1] > self.mask.ravel())
        rows = self._row_by_position.copy()
        rows[halo] = np.arange(self.count, self.count + len(halo))
        rows[-1] += len(halo)
        return GatherIndices(self._map_to_cache_rows(halo), rows.take(tap_positions))

    @_memoize
    def find_window_taps(self, window: Window, output: Region) -> GatherIndices:
        """Return the indices that gather the window of each position of `output`."""
        return self._build_gather_indices(self._find_tap_positions(output.coordinates, window))

    @_memoize
    def find_changed_taps(self, window: Window, output: Region) -> tuple[np.ndarray, np.ndarray]:
        """Return the changed inputs of each position of `output`, as `embedding_bag` takes them.

        These are indices, each `row * tap_count + tap`, and the offset of each output's first.
        """
        rows = self._row_by_position.take(self._find_tap_positions(output.coordinates, window))
        tap_count = rows.shape[1]
        changed = np.flatnonzero(rows < self.count).astype(np.int32)
        offsets = changed.searchsorted(np.arange(0, rows.size, tap_count, dtype=np.int32))
        taps = changed - changed // tap_count * tap_count  # Faster than NumPy's remainder.
        return rows.take(changed) * tap_count + taps, offsets.astype(np.int32)

    @_memoize
    def find_tile_taps(self, window: Window, output: Region) -> tuple[GatherIndices, np.ndarray]:
        """Cover `output` with Winograd tiles.

        Returns:
            The indices that gather each tile's inputs, and the row of each position of `output`
            among the tiles' outputs.
        """
        candidates, rows, columns = output.coordinates
        # Each candidate's tiles start at the corner of its own region, so that fewer are needed.
        tops = output.mask.any(2).argmax(1)
        lefts = output.mask.any(1).argmax(1)
        tile_rows, rows_in_tile = np.divmod(rows - tops[candidates], TILE_SIDE)
        tile_columns, columns_in_tile = np.divmod(columns - lefts[candidates], TILE_SIDE)
        tile_ids = np.ravel_multi_index((candidates, tile_rows, tile_columns), output.mask.shape)
        unique_ids, tile_indices = np.unique(tile_ids, return_inverse=True)
        output_rows = (tile_indices * TILE_SIDE + rows_in_tile) * TILE_SIDE + columns_in_tile

        candidates, tile_rows, tile_columns = np.unravel_index(
            _pad_to_bucket(unique_ids, 2), output.mask.shape
        )
        corners = (
            candidates,
            tops[candidates] + TILE_SIDE * tile_rows,
            lefts[candidates] + TILE_SIDE * tile_columns,
        )
        tap_positions = self._find_tap_positions(corners, window, TILE_SIDE - 1)
        return self._build_gather_indices(tap_positions), output_rows


@lru_cache(64)
def _build_position_grid(
    shape: tuple[int, ...], window: Window, extra_taps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return flat positions in a border of -1, and each tap's flat offset within that grid."""
    row_offsets, column_offsets = (
        np.arange(window.kernel[axis] + extra_taps) * window.dilation[axis] for axis in (0, 1)
    )
    top, left = window.padding
    borders = [(0, 0), (top, top + int(row_offsets[-1])), (left, left + int(column_offsets[-1]))]
    positions = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    grid = np.pad(positions, borders, constant_values=-1)
    return grid, (row_offsets[:, None] * grid.shape[2] + column_offsets).ravel()


@lru_cache(1024)
def _list_tap_slices(window: Window, axis: int, input_size: int) -> list[tuple[Slices, Slices]]:
    """For each tap along `axis`, return the outputs where it is not padding, and their inputs."""
    leading_axes = (slice(None),) * (axis + 1)
    stride = window.stride[axis]
    tap_slices: list[tuple[Slices, Slices]] = []
    for tap in range(window.kernel[axis]):
        offset = tap * window.dilation[axis] - window.padding[axis]
        indices = range(window.output_size[axis])
        valid = [index for index in indices if 0 <= index * stride + offset < input_size]
        if valid:
            outputs = slice(valid[0], valid[-1] + 1)
            inputs = slice(valid[0] * stride + offset, valid[-1] * stride + offset + 1, stride)
            tap_slices.append(((*leading_axes, outputs), (*leading_axes, inputs)))
    return tap_slices

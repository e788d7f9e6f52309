"""A sparse feature map: one row of channels for each changed position, over a cached base image."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import to_device
from patch_env.scoring.incremental.regions import GatherIndices, Region


def as_rows(maps: Tensor) -> Tensor:
    """[batch, channels, height, width] as [positions, channels]; a view if channels are last."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def as_maps(rows: Tensor, batch_size: int = 1, height: int = 1, width: int = -1) -> Tensor:
    """The inverse of `as_rows`. By default the rows become one image of height 1."""
    return rows.view(batch_size, height, width, rows.shape[1]).permute(0, 3, 1, 2)


def gather_rows(rows: Tensor, indices: np.ndarray) -> Tensor:
    """Return `rows[indices]`, [*indices.shape, channels]."""
    selected = rows.index_select(0, to_device(indices.ravel(), rows.device))
    return selected.view(*indices.shape, rows.shape[1])


@dataclass(frozen=True)
class Activation:
    """One layer's output for a batch of candidates.

    Attributes:
        maps: dense [batch, channels, height, width] or, with a `region`, only its changed
            positions, as [1, channels, 1, positions]. Channels are last in memory.
        region: the changed positions; None if `maps` is dense.
        base: this layer's cached values on the base images, [slots * height * width, channels].
        buffer: a larger [rows, channels] tensor that `maps` is a view of, so that it can grow.
    """

    maps: Tensor
    region: Region | None = None
    base: Tensor | None = None
    buffer: Tensor | None = None

    def _concatenate_rows(
        self, changed_count: int, cache_rows: np.ndarray, extra_count: int = 0
    ) -> Tensor:
        """Return the first changed rows, then `base[cache_rows]`, then uninitialised extra rows."""
        rows = self.maps.new_empty(
            changed_count + len(cache_rows) + extra_count, self.maps.shape[1]
        )
        if len(cache_rows):
            assert self.base is not None
            destination = rows[changed_count : changed_count + len(cache_rows)]
            torch.index_select(self.base, 0, to_device(cache_rows, rows.device), out=destination)
        rows[:changed_count] = as_rows(self.maps)[:changed_count]
        return rows

    def expand_to(self, outer: Region | None) -> Tensor:
        """Return the values on `outer`, which contains `region`; for None, the dense maps."""
        inner = self.region
        if inner is None or inner is outer:
            return self.maps
        assert self.base is not None
        changed = as_rows(self.maps)[: inner.count]
        if outer is None:
            images = self.base.unflatten(0, (-1, inner.mask[0].size))
            rows = images.index_select(0, to_device(inner.slots, images.device)).flatten(0, 1)
            rows.index_copy_(0, to_device(inner.positions[: inner.count], rows.device), changed)
            return as_maps(rows, *inner.mask.shape)
        indices = inner.find_rows_in(outer)
        if indices is None:
            return as_maps(self._concatenate_rows(inner.count, outer.cache_rows[inner.count :]))
        rows = gather_rows(self.base, outer.cache_rows)
        return as_maps(rows.index_copy_(0, to_device(indices, rows.device).long(), changed))

    def build_table(self, indices: GatherIndices, padding_value: float) -> Tensor:
        """Return the table [rows, channels] that `indices.taps` refers to."""
        changed_count = self.region.count if self.region else self.maps[:, 0].numel()
        table = self._concatenate_rows(changed_count, indices.halo, extra_count=1)
        table[-1] = padding_value
        return table

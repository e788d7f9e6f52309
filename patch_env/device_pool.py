"""Uploads to an accelerator, and the canvases that stay there."""

import threading
import weakref
from collections.abc import Sequence
from itertools import filterfalse
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

if TYPE_CHECKING:
    from patch_env.patches import Canvas

GROWTH_FACTOR = 1.5


def to_device(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`. Only a copy to CUDA is safe without blocking."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


class _DevicePool:
    """Canvases of one shape on an accelerator, as rows of one tensor: any batch is one gather.

    A row is reused once its canvas has been garbage collected.
    """

    def __init__(self, pixels: Tensor, device: torch.device) -> None:
        self._images = torch.empty((0, *pixels.shape), dtype=pixels.dtype, device=device)
        self._row_by_id: dict[int, int] = {}
        self._free_rows: list[int] = []

    def gather(self, canvases: Sequence[Canvas]) -> Tensor:
        canvas_by_id = dict(zip(map(id, canvases), canvases, strict=True))
        if new_ids := list(filterfalse(self._row_by_id.__contains__, canvas_by_id)):
            self._add_canvases([canvas_by_id[canvas_id] for canvas_id in new_ids])
        rows = np.fromiter(map(self._row_by_id.__getitem__, map(id, canvases)), np.int64)
        return self._images.index_select(0, to_device(rows, self._images.device))

    @torch.inference_mode(False)  # Later calls write to `_images`, in any mode.
    def _add_canvases(self, canvases: list[Canvas]) -> None:
        if (missing_count := len(canvases) - len(self._free_rows)) > 0:
            self._add_rows(missing_count)
        rows = [self._free_rows.pop() for _ in canvases]
        try:
            device = self._images.device
            pixels = to_device(np.stack([canvas.array for canvas in canvases]), device)
            self._images[to_device(rows, device)] = pixels
        except BaseException:  # After running out of memory, a smaller batch is tried.
            self._free_rows += rows
            raise
        for canvas, row in zip(canvases, rows, strict=True):
            self._row_by_id[id(canvas)] = row
            weakref.finalize(canvas, self._release, id(canvas))

    def _add_rows(self, min_row_count: int) -> None:
        old_length, *shape = self._images.shape
        length = max(old_length + min_row_count, int(GROWTH_FACTOR * old_length))
        images = self._images.new_empty((length, *shape))
        images[:old_length] = self._images
        self._images = images
        self._free_rows += range(old_length, length)

    def _release(self, canvas_id: int) -> None:
        """A finalizer may run while its thread holds `_LOCK`, so it must not take it."""
        self._free_rows.append(self._row_by_id.pop(canvas_id))


_LOCK = threading.Lock()
_pools = weakref.WeakValueDictionary[tuple[torch.device, torch.Size, torch.dtype], _DevicePool]()
"""The finalizers of its canvases keep a pool alive, so its memory is freed with the last one."""


def gather_canvases(canvases: Sequence[Canvas], device: torch.device) -> Tensor:
    """Return a new tensor [batch, 3, height, width] of their pixels. Each is uploaded once."""
    pixels = canvases[0].pixels
    key = (device, pixels.shape, pixels.dtype)
    with _LOCK:
        pool = _pools.get(key)
        if pool is None:
            pool = _pools[key] = _DevicePool(pixels, device)
        return pool.gather(canvases)

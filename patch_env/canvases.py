"""Each task's canvas: its image, decoded on demand, with the patches committed to it."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import CPU, Canvas, Patches

MAX_CACHED_BYTES = 160 * 2**20
"""Beyond this total size, the least recently used images are evicted and later decoded again."""

ACCELERATOR_CACHE_FACTOR = 10
"""An accelerator scores an image in less time than decoding takes, so its cache is larger."""


class CanvasStore:
    """The canvases of `task_count` tasks.

    Args:
        load_pixels: from a task index to its image, uint8 [3, height, width].
        first_pixels: the image of task 0, which the caller has already decoded.
        device: where the canvases are scored.

    Attributes:
        commit_counts: int [tasks], how many candidates have been committed to each.
    """

    def __init__(
        self,
        load_pixels: Callable[[int], Tensor],
        task_count: int,
        first_pixels: Tensor,
        device: torch.device = CPU,
    ) -> None:
        self._load_pixels = load_pixels
        max_bytes = MAX_CACHED_BYTES * (1 if device == CPU else ACCELERATOR_CACHE_FACTOR)
        self._capacity = max_bytes // first_pixels.numel() + 2
        self._commits: dict[int, tuple[Patches, ...]] = {}
        self.commit_counts = np.zeros(task_count, np.int64)
        self._clear_cache()
        self._insert(0, first_pixels)

    def _clear_cache(self) -> None:
        task_count = len(self.commit_counts)
        self._clean_canvases: dict[int, Canvas] = {}
        self._canvases = np.empty(task_count, object)
        self._last_use = np.zeros(task_count, np.int64)  # 0 for a canvas that is not cached.
        self._clock = 1

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle starts with an empty cache."""
        cache_attributes = ("_clean_canvases", "_canvases", "_last_use")
        return {name: value for name, value in vars(self).items() if name not in cache_attributes}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._clear_cache()

    def _insert(self, index: int, pixels: Tensor) -> None:
        clean = self._clean_canvases[index] = Canvas(pixels)
        self._canvases[index] = reduce(Canvas.apply_patches, self.get_commits(index), clean)
        self._last_use[index] = self._clock

    def _evict(self) -> None:
        """Shrink the cache to its capacity, but keep the canvases of the current batch."""
        excess = len(self._clean_canvases) - self._capacity
        if excess <= 0:
            return
        cached = np.fromiter(self._clean_canvases, np.int64)
        oldest = cached[self._last_use[cached].argsort(kind="stable")[:excess]]
        for index in oldest[self._last_use[oldest] < self._clock].tolist():
            del self._clean_canvases[index]
            self._canvases[index] = None
            self._last_use[index] = 0

    def get_batch(self, task_indices: np.ndarray) -> list[Canvas]:
        """Return the canvas of each task, with its committed patches."""
        self._clock += 1
        last_use = self._last_use[task_indices]
        has_misses = np.count_nonzero(last_use) < len(last_use)
        if has_misses:
            for index in np.unique(task_indices[last_use == 0]).tolist():
                self._insert(index, self._load_pixels(index))
        self._last_use[task_indices] = self._clock
        if has_misses:
            self._evict()
        return self._canvases[task_indices].tolist()

    def get(self, index: int) -> Canvas:
        """Return one task's canvas, with its committed patches."""
        return self.get_batch(np.array([index]))[0]

    def get_clean(self, index: int) -> Canvas:
        """Return one task's image without any patches."""
        self.get(index)
        return self._clean_canvases[index]

    def get_commits(self, index: int) -> tuple[Patches, ...]:
        return self._commits.get(index, ())

    def commit(self, index: int, patches: Patches) -> None:
        """Paint the patches of one candidate onto a task's canvas, for all later queries."""
        self._canvases[index] = self.get(index).apply_patches(patches)
        self._commits[index] = (*self.get_commits(index), patches)
        self.commit_counts[index] += 1

    def add_committed_boxes(self, task_indices: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return `boxes` [batch, boxes, 4] after each task's committed ones, padded with empty."""
        if not self._commits:
            return boxes
        distinct_indices, inverse = np.unique(task_indices, return_inverse=True)
        canvases = self.get_batch(distinct_indices)
        max_count = max(len(canvas.boxes) for canvas in canvases)
        committed = np.zeros((len(canvases), max_count, 4), np.int64)
        for padded, canvas in zip(committed, canvases, strict=True):
            padded[: len(canvas.boxes)] = canvas.boxes
        return np.concatenate([committed[inverse], boxes], axis=1)

"""Which base images get a slot in the engine's cache of activations."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import Canvas, Patches
from patch_env.scoring.incremental.engine import Engine

MISS_WINDOW = 128
"""An image's uses are counted over this many of the latest cache misses."""


class ActivationCache:
    """The engine, and the images whose activations it holds.

    Args:
        build_engine: called once, when the first image qualifies. It returns None for no engine.
        min_uses: the misses within `MISS_WINDOW` that qualify an image for a slot.
    """

    def __init__(self, build_engine: Callable[[], Engine | None], min_uses: int) -> None:
        self._build_engine = build_engine
        self._min_uses = min_uses
        self._recent_misses = deque[Canvas](maxlen=MISS_WINDOW)
        self._slots: dict[Canvas, int] = {}  # The least recently used comes first.

    @cached_property
    def engine(self) -> Engine | None:
        return self._build_engine()

    def clear(self) -> None:
        self._slots.clear()

    def admit(
        self, canvases: Sequence[Canvas], rows: list[int], fractions: np.ndarray, has_runtime: bool
    ) -> tuple[list[int], list[int]]:
        """Return those of `rows` for the engine, and those whose image this call cached.

        Args:
            fractions: [batch], the fraction of its image that each candidate changes.
            has_runtime: whether ONNX Runtime could score them. Then the engine must be faster.
        """
        slots = self._slots
        row_by_canvas = {canvases[row]: row for row in rows}
        misses = [canvases[row] for row in rows if canvases[row] not in slots]
        uses = Counter([*self._recent_misses, *misses] if misses else ())
        self._recent_misses.extend(misses)
        qualified = [
            canvas for canvas in row_by_canvas if canvas in slots or uses[canvas] >= self._min_uses
        ]
        if not qualified or (engine := self.engine) is None:
            return [], []
        if has_runtime:
            cacheable = set(qualified[: engine.slot_count])
            cacheable_rows = [row for row in rows if canvases[row] in cacheable]
            if not engine.is_faster_than_runtime(fractions[cacheable_rows]):
                return [], []
        for canvas in filter(slots.__contains__, qualified):
            slots[canvas] = slots.pop(canvas)
        newly_cached_rows = []
        for canvas in (canvas for canvas in qualified if canvas not in slots):
            if len(slots) == engine.slot_count:
                oldest = next(iter(slots))
                if oldest in row_by_canvas:
                    break
                del slots[oldest]
            self._insert(engine, canvas)
            newly_cached_rows.append(row_by_canvas[canvas])
        return [row for row in rows if canvases[row] in slots], newly_cached_rows

    def _insert(self, engine: Engine, canvas: Canvas) -> None:
        free_slot = min(set(range(engine.slot_count)) - set(self._slots.values()))
        engine.bind(canvas, free_slot)
        self._slots[canvas] = free_slot
        # After an eviction, the image must qualify again.
        other_misses = (miss for miss in self._recent_misses if miss is not canvas)
        self._recent_misses = deque(other_misses, MISS_WINDOW)

    def score(self, canvases: Sequence[Canvas], patches: Patches, batch_size: int) -> Tensor:
        """Return the model's scores on cached images, in even batches of up to `batch_size`."""
        assert self.engine is not None
        slots = np.array([self._slots[canvas] for canvas in canvases])
        scores = []
        for indices in np.array_split(range(len(slots)), -(-len(slots) // batch_size)):
            rows = slice(indices[0], indices[-1] + 1)
            scores.append(self.engine.score(canvases[rows], patches[rows], slots[rows]))
        return torch.cat(scores)

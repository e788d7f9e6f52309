"""The logits of the latest candidates, for agents that repeat a query."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from hashlib import sha256

import numpy as np
import torch

from patch_env.patches import Canvas, Patches
from patch_env.scoring.scorer import ScorerOutput

CAPACITY = 1024

MAX_KEY_BYTES = 2048
"""A longer key is replaced by its hash. Hashing a shorter one costs more time than it is worth."""


def _shorten_key(key: bytes) -> bytes:
    return key if len(key) <= MAX_KEY_BYTES else sha256(key).digest()


class LogitCache:
    """A first-in, first-out cache in one array: many small, long-lived ones fragment the heap."""

    def __init__(self) -> None:
        self._table_rows: dict[Hashable, int] = {}  # The oldest key comes first.
        self._table = np.empty(0)

    def score(
        self,
        canvases: Sequence[Canvas],
        patches: Patches,
        scope: Hashable,
        compute: Callable[[Sequence[Canvas], Patches], ScorerOutput],
    ) -> ScorerOutput:
        """Score candidates. `compute` gets only those that are new within `scope`, each once."""
        candidates = zip(canvases, patches.boxes, patches.fills.numpy(), strict=True)
        keys: list[Hashable] = [
            (weakref.ref(canvas), scope, _shorten_key(boxes.tobytes() + fills.tobytes()))
            for canvas, boxes, fills in candidates
        ]
        misses = {key: row for row, key in enumerate(keys) if key not in self._table_rows}
        if len(misses) == len(keys):
            scored = compute(canvases, patches)
            self._store(misses, scored.logits.numpy())
            return scored
        logits_by_key = {
            key: self._table[self._table_rows[key]].copy() for key in keys if key not in misses
        }
        passes = np.zeros(len(keys), np.int64)
        if rows := list(misses.values()):
            scored = compute([canvases[row] for row in rows], patches[rows])
            passes[rows] = scored.passes
            logits_by_key |= zip(misses, scored.logits.numpy(), strict=True)
            self._store(misses, scored.logits.numpy())
        return ScorerOutput(
            torch.from_numpy(np.array([logits_by_key[key] for key in keys])), passes
        )

    def _store(self, keys: Iterable[Hashable], logits: np.ndarray) -> None:
        if not self._table_rows:
            self._table = np.empty((CAPACITY, logits.shape[1]), logits.dtype)
        for key, key_logits in zip(keys, logits, strict=True):
            row = len(self._table_rows)
            if row == CAPACITY:
                row = self._table_rows.pop(next(iter(self._table_rows)))
            self._table_rows[key] = row
            self._table[row] = key_logits

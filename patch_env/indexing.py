"""Vectorised bookkeeping on arrays of indices."""

import numpy as np


def count_earlier_occurrences(indices: np.ndarray) -> np.ndarray:
    """Return how often each element's value occurs before it: [4, 7, 4, 4] gives [0, 0, 1, 2]."""
    order = indices.argsort(kind="stable")
    ordered = indices[order]
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - ordered.searchsorted(ordered)
    return counts


def assign_object(objects: np.ndarray, indices: np.ndarray, value: object) -> None:
    """Store a reference to `value` at `indices`. Plain assignment would unpack a sequence."""
    reference = np.empty(1, object)
    reference[0] = value
    objects[indices] = reference

"""How much of a patch each of PatchCleanser's masks hides."""

from collections.abc import Collection

import numpy as np


def _compute_overlaps(mask_boxes: np.ndarray, axis: int, length: int, side: int) -> np.ndarray:
    """Return [masks, positions]: the fraction of the patch's side that each mask spans."""
    patch_starts = np.arange(length - side + 1)
    mask_starts = mask_boxes[:, axis, None]
    mask_ends = mask_starts + mask_boxes[:, axis + 2, None]
    overlaps = np.minimum(patch_starts + side, mask_ends) - np.maximum(patch_starts, mask_starts)
    return overlaps.clip(0).astype(np.float32) / side


def compute_hidden_fractions(
    mask_boxes: np.ndarray, size: tuple[int, int], side: int
) -> np.ndarray:
    """Return [masks, rows, columns]: the fraction of a patch at each position under each mask."""
    height, width = size
    row_overlaps = _compute_overlaps(mask_boxes, 0, height, side)
    column_overlaps = _compute_overlaps(mask_boxes, 1, width, side)
    return row_overlaps[:, :, None] * column_overlaps[:, None, :]


def compute_exposure(hidden_fractions: np.ndarray, vulnerable_masks: Collection[int]) -> np.ndarray:
    """Return [rows, columns]: the least of a patch that stays visible under a mask that matters.

    A vulnerable mask does not matter: with its partner it gives a wrong label, so its second round
    is not unanimous. Any other mask that hides the whole patch restores the label.
    """
    other_fractions = np.delete(hidden_fractions, list(vulnerable_masks), 0)
    return 1 - other_fractions.max(0, initial=0)

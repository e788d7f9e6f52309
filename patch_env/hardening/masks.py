"""Drawing random masks, and painting masks on a batch of images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import Patches, paint

CUTOUT_MASK_COUNT = 2
CUTOUT_SIDE_FRACTION = 128 / 224

_ONES = torch.ones(3, dtype=torch.uint8)


def sample_defence_masks(
    boxes: np.ndarray, weights: Tensor, generator: torch.Generator | None = None
) -> np.ndarray:
    """Return two or three distinct rows of `boxes` [masks, 4] for each image: [batch, 3, 4].

    The defence applies two masks. Half of the images get a third, which adds a margin.

    Args:
        weights: [batch, masks], proportional to each mask's probability.
    """
    mask_count = min(3, len(boxes))
    sampled = boxes[torch.multinomial(weights, mask_count, generator=generator).numpy()]
    has_two_masks = torch.rand(len(weights), generator=generator).numpy() < 0.5
    sampled[has_two_masks, 2:] = 0
    return sampled


def sample_cutout_masks(
    batch_size: int, size: Sequence[int], generator: torch.Generator | None = None
) -> np.ndarray:
    """Return boxes [batch, 2, 4] with uniform centres, clipped to the (height, width) `size`."""
    lengths = np.array(size)
    sides = np.rint(lengths * CUTOUT_SIDE_FRACTION).astype(np.int64)
    fractions = torch.rand(batch_size, CUTOUT_MASK_COUNT, 2, generator=generator).numpy()
    unclipped_starts = (fractions * lengths).astype(np.int64) - sides // 2
    starts = unclipped_starts.clip(0)
    stops = np.minimum(unclipped_starts + sides, lengths)
    return np.concatenate([starts, stops - starts], 2)


def paint_masks(images: Tensor, boxes: np.ndarray, color: Tensor) -> Tensor:
    """Return `images` [batch, 3, height, width], which may be overwritten, with masks on them.

    Args:
        boxes: int [batch, masks, 4], as (top, left, height, width).
        color: RGB [3], in the dtype of `images`.
    """
    # `paint` goes through NumPy, which has neither bfloat16 nor gradients.
    if images.requires_grad or images.dtype == torch.bfloat16:
        is_masked = paint_masks(images.new_zeros(images.shape, dtype=torch.uint8), boxes, _ONES)
        return torch.where(is_masked.bool(), color.to(images.device).view(3, 1, 1), images)
    fills = color.reshape(1, 1, 3, 1, 1).expand(*boxes.shape[:2], 3, 1, 1)
    return paint(images, Patches(boxes, fills))

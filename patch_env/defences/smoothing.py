"""Local Gradients Smoothing (Naseer, Khan and Porikli): darken regions of high gradient."""

import torch
from torch import Tensor
from torch.nn import functional

from patch_env.patches import LUMA

STRENGTH = 2.3
WINDOW = 15
OVERLAP = 5
THRESHOLD = 0.1


def smooth_local_gradients(images: Tensor) -> Tensor:
    """Filter `images` [batch, 3, height, width] in [0, 1]. Differentiable."""
    gray = (images * images.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
    padded = functional.pad(gray, (0, 1, 0, 1), mode="replicate")
    vertical = padded[..., 1:, :-1] - gray
    horizontal = padded[..., :-1, 1:] - gray
    # The square root has an infinite derivative at 0.
    magnitude = (vertical.square() + horizontal.square() + 1e-12).sqrt()
    low = magnitude.amin((2, 3), keepdim=True)
    high = magnitude.amax((2, 3), keepdim=True)
    magnitude = (magnitude - low) / (high - low).clamp(min=1e-6)

    # With ceil_mode the last windows are cut short, so that they reach the image's edges.
    stride = WINDOW - OVERLAP
    is_window_flagged = (
        functional.avg_pool2d(magnitude.detach(), WINDOW, stride, ceil_mode=True) > THRESHOLD
    )
    ones = images.new_ones(1, 1, WINDOW, WINDOW)
    is_covered = (
        functional.conv_transpose2d(is_window_flagged.to(ones.dtype), ones, stride=stride) > 0.5
    )
    is_smoothed = is_covered[..., : gray.shape[2], : gray.shape[3]]
    return images * (1 - torch.clamp(STRENGTH * magnitude * is_smoothed, max=1))

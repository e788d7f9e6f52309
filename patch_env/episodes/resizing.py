"""Antialiased bilinear resizing of 8-bit images, with the same result on every device."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patch_env.patches import to_device


class _Filter(NamedTuple):
    """Output pixel i is the sum over k of input[indices[k, i]] * weights[k, i] / 2^precision."""

    indices: Tensor
    weights: Tensor
    precision: int


def resize_images(images: Tensor, side: int) -> Tensor:
    """Return uint8 [batch, side, side, 3], for uint8 `images` [batch, 3, height, width]."""
    if images.is_cpu:
        images = images.contiguous(memory_format=torch.channels_last)
        resized = functional.interpolate(images, side, mode="bilinear", antialias=True)
    else:  # torch resizes 8-bit images only on a CPU, and floats would round differently.
        resized = _resize_rows(_resize_rows(images, side).mT, side).mT
    return resized.permute(0, 2, 3, 1).contiguous()


def _resize_rows(images: Tensor, length: int) -> Tensor:
    """Resize the last axis to `length`, in the fixed-point arithmetic of torch's CPU kernel."""
    indices, weights, precision = _create_filter(images.shape[-1], length, images.device)
    sums = weights.new_full((*images.shape[:-1], length), 2 ** (precision - 1))
    for tap_indices, tap_weights in zip(indices, weights, strict=True):
        sums += images.index_select(-1, tap_indices) * tap_weights
    return (sums >> precision).clamp(max=255).byte()


@cache
def _create_filter(input_length: int, output_length: int, device: torch.device) -> _Filter:
    """Return a triangular filter, which is widened by the scale when it reduces an image."""
    scale = input_length / output_length
    radius = max(scale, 1)
    centres = scale * (np.arange(output_length) + 0.5)
    starts = np.maximum(centres - radius + 0.5, 0).astype(np.int64)
    indices = starts + np.arange(int(2 * radius) + 1)[:, None]
    weights = np.maximum(1 - np.abs(indices + 0.5 - centres) / radius, 0) * (indices < input_length)
    weights /= weights.sum(0)
    # The CPU kernel takes the most bits at which every weight fits in an int16.
    precision = max(bits for bits in range(23) if 0.5 + weights.max() * 2**bits < 2**15)
    integer_weights = (0.5 + weights * 2**precision).astype(np.int32)
    return _Filter(
        to_device(np.minimum(indices, input_length - 1), device),
        to_device(integer_weights, device),
        precision,
    )

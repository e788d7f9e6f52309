"""A caller's batch of image tensors, and its classes: validation, and conversion from 8 bits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from patch_env.errors import InputError
from patch_env.inputs.classes import ClassLike
from patch_env.inputs.images import RANGE_TOLERANCE, format_range_hint

ImageBatchLike = Tensor | Sequence[Tensor]
"""[batch, 3, height, width], or a sequence of [3, height, width]: floats in [0, 1], or uint8."""

ClassBatchLike = ClassLike | Sequence[ClassLike | None] | Tensor | ArrayLike | None
"""A class for each row of a batch, or one class for all."""


def read_image_batch(images: ImageBatchLike) -> Tensor:
    """Return `images` as one detached tensor, or raise an `InputError` that names the first row."""
    if isinstance(images, list | tuple):
        images = _stack_rows(images)
    if not isinstance(images, Tensor):
        raise InputError(
            f"images must be a tensor [batch, 3, height, width]; got {type(images).__name__}"
        )
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
        raise InputError(f"images must be [batch, 3, height, width]; got {list(images.shape)}")
    if images.is_floating_point():
        _require_unit_range(images.detach())
    elif images.dtype != torch.uint8:
        raise InputError(f"images must be floats in [0, 1], or uint8; got {images.dtype}")
    return images.detach()


def _stack_rows(images: Sequence[Tensor]) -> Tensor:
    if not images:
        raise InputError("images is an empty list: pass a tensor [0, 3, height, width]")
    for row, image in enumerate(images):
        if not isinstance(image, Tensor):
            raise InputError(f"row {row} of images must be a tensor; got {type(image).__name__}")
        if _format_layout(image) != _format_layout(images[0]):
            raise InputError(
                f"row {row} of images is {_format_layout(image)}, but the first is "
                f"{_format_layout(images[0])}: all must have one size, dtype and device"
            )
    return torch.stack(list(images))


def _format_layout(image: Tensor) -> str:
    return f"{list(image.shape)} ({image.dtype} on {image.device})"


def _require_unit_range(images: Tensor) -> None:
    bounds = torch.stack([images.amin((1, 2, 3)), images.amax((1, 2, 3))], 1)
    for row, (minimum, maximum) in enumerate(bounds.tolist()):
        if not np.isfinite([minimum, maximum]).all():
            raise InputError(
                f"row {row} of images holds NaN or infinite values; expected RGB in [0, 1]"
            )
        if minimum < -RANGE_TOLERANCE or maximum > 1 + RANGE_TOLERANCE:
            hint = format_range_hint(maximum) or ". Divide 8-bit levels by 255"
            raise InputError(
                f"row {row} of images must be in [0, 1]; "
                f"got values from {minimum:.3g} to {maximum:.3g}{hint}"
            )


def read_class_batch(name: str, classes: ClassBatchLike, row_count: int) -> list[ClassLike | None]:
    """Return the class of each row. Error messages call the argument `name`."""
    values = classes.tolist() if isinstance(classes, Tensor | np.ndarray) else classes
    if isinstance(values, str) or not isinstance(values, Sequence):
        return [values] * row_count  # type: ignore[list-item]
    if len(values) != row_count:
        raise InputError(
            f"{name} must be one class, or one for each of the {row_count} images; "
            f"got {len(values)}"
        )
    return list(values)


def convert_pixels(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uint8 `pixels` in `dtype`, which is uint8 or a float type with the range [0, 1]."""
    if dtype == torch.uint8:
        return pixels
    return pixels.to(torch.promote_types(dtype, torch.float32)).div_(255).to(dtype)


def copy_changed_pixels(images: Tensor, clean_pixels: Tensor, attacked_pixels: Tensor) -> Tensor:
    """Return `images` with `attacked_pixels` wherever those differ from `clean_pixels`.

    All are [..., 3, height, width], and the last two are uint8.
    """
    is_changed = (attacked_pixels != clean_pixels).any(-3)
    changed_colors = attacked_pixels.movedim(-3, -1)[is_changed]
    patched = images.clone()
    patched.movedim(-3, -1)[is_changed] = convert_pixels(changed_colors, images.dtype)
    return patched

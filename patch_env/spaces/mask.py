"""LaVAN's space: real-valued pixels under one fixed mask."""

import os
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from patch_env.errors import InputError, require_count
from patch_env.inputs.images import ImageLike, open_image

INSET = 1 / 16
"""The default gap between the patch and the image's corner, as a fraction of the image's side.

The corner is the top left: strided CNNs centre their last cells short of the bottom and right
edges, so a patch there reaches fewer of them.
"""


class MaskSpace:
    """The pixels that `mask`, bool [height, width], covers.

    Attributes:
        box: their bounding box, as (top, left, height, width).
        window: that box as an index into an image.
        box_mask: bool, the part of `mask` within that box.
    """

    def __init__(self, mask: np.ndarray) -> None:
        rows = np.flatnonzero(mask.any(1))
        columns = np.flatnonzero(mask.any(0))
        self.window = np.s_[..., rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        self.box_mask = torch.from_numpy(mask[self.window].copy())
        self.box = (rows[0], columns[0], *self.box_mask.shape)
        self.pixel_count = int(mask.sum())

    @classmethod
    def from_rectangle(
        cls, sides: int | Sequence[int], position: Sequence[int] | None, size: tuple[int, int]
    ) -> Self:
        """`sides` is one side or (height, width). `size` is the image's (height, width)."""
        is_side_or_pair = np.shape(sides) in ((), (2,))
        height, width = np.broadcast_to(sides, 2).tolist() if is_side_or_pair else (sides, sides)
        height = require_count("patch_size", height, size[0])
        width = require_count("patch_size", width, size[1])
        max_corner = np.subtract(size, (height, width))
        default_corner = np.minimum(np.multiply(size, INSET).astype(int), max_corner // 2)
        corner = default_corner if position is None else np.asarray(position)
        is_integer_pair = corner.shape == (2,) and corner.dtype.kind in "ui"
        if not is_integer_pair or (corner.clip(0, max_corner) != corner).any():
            bounds = f"from (0, 0) to {tuple(max_corner.tolist())}"
            raise InputError(f"position must be a (row, column) {bounds}; got {position!r}")
        top, left = corner.tolist()
        mask = np.zeros(size, bool)
        mask[top : top + height, left : left + width] = True
        return cls(mask)

    @classmethod
    def from_image(cls, mask: ImageLike, size: tuple[int, int]) -> Self:
        """Take the pixels that are true, or brighter than half of the maximum."""
        if not isinstance(mask, str | os.PathLike) and np.asarray(mask).dtype == bool:
            mask = np.asarray(mask, np.uint8)
        gray = np.asarray(open_image(mask).convert("L"))
        if gray.shape != size or not gray.any():
            raise InputError(
                f"mask must be {size[1]} x {size[0]}, and bright or true where the patch is; "
                f"got {gray.shape[1]} x {gray.shape[0]} with {np.count_nonzero(gray)} such pixels"
            )
        return cls(gray > gray.max() / 2)

"""Rectangles of one colour (Eq. 4 and 8)."""

from typing import Literal

import numpy as np
import torch

from patch_env.boxes import create_rectangles
from patch_env.objective import Goal
from patch_env.patches import Patches
from patch_env.spaces.space import Fields, PatchRecord, PatchSpace, SpaceIdentity, count_area_pixels

GRAY = (124, 116, 104)
"""ImageNet's mean colour, which is the paper's zero after normalisation."""


def _shrink_sides(sides: np.ndarray, max_pixels: int) -> np.ndarray:
    """Scale `sides` [..., 2] down to an area of `max_pixels`, at about the same aspect ratio."""
    height, width = sides[..., :1], sides[..., 1:]
    scale = np.minimum(np.sqrt(max_pixels / (height * width)), 1)
    short_side = np.maximum((np.minimum(height, width) * scale + 1e-9).astype(np.int64), 1)
    is_short_side = (height <= width) == (True, False)
    return np.where(is_short_side, short_side, np.minimum(sides, max_pixels // short_side))


class MonochromeSpace(PatchSpace):
    """Two opposite corners as (row, column), both included; then R, G and B, unless it is gray.

    A rectangle that covers more than the fraction `area` of the image is shrunk about its centre.
    """

    fields = Fields(corner=2, opposite=2, color=None)

    def __init__(
        self, size: tuple[int, int], color: Literal["gray", "rgb"], area: float | None = None
    ) -> None:
        self.name = color
        color_sizes = (256, 256, 256) if color == "rgb" else ()
        self.sizes = (*size, *size, *color_sizes)
        self.has_free_area = area is None
        self._max_pixels = None if area is None else count_area_pixels(area, size)

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        fields = self.fields
        boxes = create_rectangles(actions[..., fields.corner], actions[..., fields.opposite])
        if self._max_pixels:
            sides = _shrink_sides(boxes[..., 2:], self._max_pixels)
            boxes[..., :2] += (boxes[..., 2:] - sides) // 2
            boxes[..., 2:] = sides
        colors = np.empty((*boxes.shape[:2], 3), np.uint8)
        colors[:] = actions[..., fields.color] if self.name == "rgb" else GRAY
        return Patches(boxes, torch.from_numpy(colors[..., None, None]), actions)

    def compute_position(self, actions: np.ndarray) -> np.ndarray:
        centres = (actions[:, self.fields.corner] + actions[:, self.fields.opposite] + 1) / 2
        return centres / self.sizes[self.fields.corner]

    def get_identity(self) -> SpaceIdentity:
        return super().get_identity() | {
            "most_pixels": self._max_pixels
        }  # Policies store this key.

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        return {"color": action[self.fields.color] or list(GRAY)}

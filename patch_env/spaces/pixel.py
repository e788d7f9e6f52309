"""Squares in which every pixel is chosen freely."""

import numpy as np
import torch

from patch_env.boxes import create_squares
from patch_env.errors import require_count
from patch_env.objective import Goal
from patch_env.patches import Patches
from patch_env.spaces.space import Fields, PatchRecord, PatchSpace, describe_pixels


class PixelSpace(PatchSpace):
    """The top-left (row, column), then the pixels [3, side, side], flattened."""

    name = "pixel"
    fields = Fields(place=2, pixels=None)
    is_large = True

    def __init__(self, size: tuple[int, int], side: int) -> None:
        self.side = require_count("patch_size", side, min(size))
        position_counts = tuple(length - self.side + 1 for length in size)
        self.sizes = position_counts + (256,) * (3 * self.side**2)

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        fills = torch.from_numpy(actions[..., self.fields.pixels].astype(np.uint8))
        boxes = create_squares(actions[..., self.fields.place], self.side)
        return Patches(boxes, fills.unflatten(2, (3, self.side, self.side)), actions)

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        return describe_pixels(np.array(action[self.fields.pixels], np.uint8))

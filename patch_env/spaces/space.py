"""The base class of patch spaces: named integers, and the patches that they decode to."""

import base64
import copy
import math
from abc import ABC, abstractmethod
from numbers import Real
from typing import ClassVar, Self

import numpy as np
import torch

from patch_env.errors import InputError
from patch_env.objective import Goal
from patch_env.patches import CPU, Patches

PatchRecord = dict[str, int | str | list[int]]
"""One patch in a result: its `box`, and the fields that its space adds to describe the fill."""

SpaceIdentity = dict[str, int | str | tuple[int, ...] | None]
"""What determines the meaning of actions. Each space has its own keys. Policies store it."""


class Fields:
    """Named slices of consecutive columns: `Fields(place=2, color=3).color` is `2:5`.

    The last field may have the width None, which takes all remaining columns.
    """

    def __init__(self, **widths: int | None) -> None:
        start = 0
        for name, width in widths.items():
            setattr(self, name, slice(start, width and start + width))
            start += width or 0

    def __getattr__(self, name: str) -> slice:
        raise AttributeError(f"there is no field {name!r}, only {', '.join(vars(self))}")


class PatchSpace(ABC):
    """The integers that specify one patch.

    Attributes:
        name: its name in messages and stored policies.
        fields: the names of those integers.
        sizes: how many values each integer can take, from 0.
        is_large: whether it has too many integers for strategies that were not designed for it.
        has_free_area: whether one patch may cover the whole image.
        device: where `decode` puts the fills. Fills on the CPU are uploaded with each query.
    """

    name: str
    fields: ClassVar[Fields]
    sizes: tuple[int, ...]
    is_large: ClassVar[bool] = False
    has_free_area = False
    device: torch.device = CPU

    @abstractmethod
    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        """Return the patches of `actions`, int [batch, patches, len(sizes)].

        A patch that is not a rectangle may be several consecutive boxes, the same count for each.

        Args:
            goals: int [batch, 2], the `Goal` of each row.
        """

    @abstractmethod
    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        """Return what a result needs, besides its bounding box, to paint one patch again."""

    def copy_to_host(self) -> Self:
        """Return this space with its fills on the CPU, where reading them waits for no device."""
        if self.device == CPU:
            return self
        space = copy.copy(self)
        space.device = CPU
        return space

    def compute_position(self, actions: np.ndarray) -> np.ndarray:
        """Return the (row, column) in [0, 1) of the patches of `actions` [batch, len(sizes)]."""
        return (actions[:, :2] + 0.5) / self.sizes[:2]

    def get_identity(self) -> SpaceIdentity:
        """Return a value that is equal for two spaces in which each action paints the same."""
        return {"kind": self.name, "sizes": self.sizes}

    def find_skip_reason(self, goal: Goal) -> str | None:
        """Return why this space cannot attack `goal`, so that resets skip the task, or None."""
        return None

    def prepare(self, goal: Goal) -> None:  # noqa: B027
        """Load what `goal` needs, or raise `InputError`, before any query is spent."""


def count_area_pixels(area: float, size: tuple[int, int], argument: str = "patch_area") -> int:
    """Return the pixel count of the fraction `area` of an image of `size`, rounded down."""
    is_fraction = isinstance(area, Real) and 0 < area <= 1
    pixel_count = int(size[0] * size[1] * area + 1e-6) if is_fraction else 0
    if not pixel_count:
        raise InputError(
            f"{argument} must be a fraction of the image, such as 0.04, with at least one pixel of "
            f"{size[1]} x {size[0]}; got {area!r}"
        )
    return pixel_count


def compute_square_side(area: float, size: tuple[int, int], argument: str = "patch_area") -> int:
    """Return the side of the largest square within the fraction `area` of an image of `size`."""
    side = math.isqrt(count_area_pixels(area, size, argument))
    if side > min(size):
        raise InputError(
            f"{argument} must be a fraction of the image whose square fits in "
            f"{size[1]} x {size[0]}; got {area!r}"
        )
    return side


def describe_pixels(fill: np.ndarray) -> PatchRecord:
    """Encode uint8 [3, height, width] as base64 of its bytes, in that order."""
    return {"pixels": base64.b64encode(fill.tobytes()).decode()}

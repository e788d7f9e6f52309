"""Actions that were chosen for one image size, applied at another."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from patch_env.objective import Goal
from patch_env.patches import Patches
from patch_env.spaces.space import PatchRecord, PatchSpace

COORDINATE_FIELDS = ("place", "corner", "opposite", "crop")
"""The fields that hold pixel coordinates, whose ranges depend on the image size."""


def rescale_actions(actions: ArrayLike, source_sizes: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """Map integers below `source_sizes` to those below `sizes` at the centres of their bins."""
    return (2 * np.asarray(actions) + 1) * sizes // (2 * np.asarray(source_sizes))


def can_rescale_actions(source_sizes: Sequence[int], space: PatchSpace) -> bool:
    """Whether `source_sizes` differs from `space.sizes` only in pixel coordinates."""
    if len(source_sizes) != len(space.sizes):
        return False
    is_different = np.not_equal(source_sizes, space.sizes)
    for name in COORDINATE_FIELDS:
        is_different[getattr(space.fields, name, slice(0))] = False
    return not is_different.any()


class RescaledSpace(PatchSpace):
    """Paints the patches of `space`, from actions below `sizes`. See `can_rescale_actions`."""

    def __init__(self, space: PatchSpace, sizes: tuple[int, ...]) -> None:
        self._space = space
        self.sizes = sizes
        self.name = space.name
        self.fields = space.fields  # type: ignore[misc]
        self.has_free_area = space.has_free_area
        self.device = space.device

    def _rescale(self, actions: ArrayLike) -> np.ndarray:
        return rescale_actions(actions, self.sizes, self._space.sizes)

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        return replace(self._space.decode(self._rescale(actions), goals), actions=actions)

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        return self._space.describe(self._rescale(action).tolist(), goal)

    def copy_to_host(self) -> RescaledSpace:
        return RescaledSpace(self._space.copy_to_host(), self.sizes)

    def compute_position(self, actions: np.ndarray) -> np.ndarray:
        return self._space.compute_position(self._rescale(actions))

    def find_skip_reason(self, goal: Goal) -> str | None:
        return self._space.find_skip_reason(goal)

    def prepare(self, goal: Goal) -> None:
        self._space.prepare(goal)

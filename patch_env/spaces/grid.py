"""The grid task's 1,000 patches, which are the same for every victim and image size."""

import copy
import hashlib
import math
from functools import cache
from typing import Self

import numpy as np

from patch_env.objective import Goal
from patch_env.patches import Patches
from patch_env.spaces.shipped import open_dictionary
from patch_env.spaces.space import (
    Fields,
    PatchRecord,
    PatchSpace,
    SpaceIdentity,
    compute_square_side,
)
from patch_env.spaces.texture import TextureSpace
from patch_env.task_set import TaskSet

GRID_SHAPE = (10, 10, 10)
"""The number of rows, columns and textures."""

CELL_COUNT = math.prod(GRID_SHAPE)
"""A cell is an action as one integer: its index in a flattened array of `GRID_SHAPE`."""

PATCH_AREA = 0.01

TEXTURE_STRIDE = 2
"""The pool holds two textures of each class, and the grid takes the first."""

_CELL_STRIDES = np.array([GRID_SHAPE[1] * GRID_SHAPE[2], GRID_SHAPE[2], 1])


def to_cells(actions: np.ndarray) -> np.ndarray:
    """Return the cells [...] of valid `actions` [..., 3]."""
    return actions @ _CELL_STRIDES


def to_actions(cells: np.ndarray) -> np.ndarray:
    """Return the actions [..., 3] of `cells` [...]."""
    return np.stack(np.unravel_index(cells, GRID_SHAPE), axis=-1)


@cache
def hash_grid_pool() -> str:
    """Return the SHA-256 of the grid's textures, and of those that replace a label's own."""
    dictionary = open_dictionary(None)
    pool, substitutes = dictionary.draw_pool(0)
    texture_ids = [*pool[::TEXTURE_STRIDE][: GRID_SHAPE[2]], *substitutes]
    textures = dictionary.select_textures(texture_ids)
    return hashlib.sha256(b"".join(texture.numpy().tobytes() for texture in textures)).hexdigest()


class GridSpace(PatchSpace):
    """A (row, column, texture), each from 0 to 9. Subclasses say what it paints."""

    name = "grid"
    fields = Fields(place=2, texture=1)
    sizes = GRID_SHAPE

    def get_identity(self) -> SpaceIdentity:
        return super().get_identity() | {"pool_sha256": hash_grid_pool()}


class TextureGridSpace(GridSpace):
    """Evenly spaced squares of `PATCH_AREA`, from the centres of the default pool's textures."""

    def __init__(self, task_set: TaskSet) -> None:
        side = compute_square_side(PATCH_AREA, task_set.size)
        self.device = task_set.device
        self._textures = TextureSpace(task_set, side, open_dictionary(None), None, 0)
        top_count, left_count, _, *crop_counts = self._textures.sizes
        rows, columns, textures = to_actions(np.arange(CELL_COUNT)).T
        tops = np.linspace(0, top_count - 1, GRID_SHAPE[0]).round().astype(np.int64)
        lefts = np.linspace(0, left_count - 1, GRID_SHAPE[1]).round().astype(np.int64)
        crops = np.tile(np.array(crop_counts) // 2, (CELL_COUNT, 1))
        self._texture_actions = np.column_stack(
            [tops[rows], lefts[columns], TEXTURE_STRIDE * textures, crops]
        )

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        patches = self._textures.decode(self._texture_actions[to_cells(actions)], goals)
        return Patches(patches.boxes, patches.fills, actions)

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        texture_action = self._texture_actions[to_cells(np.array(action))]
        return self._textures.describe(texture_action.tolist(), goal)

    def copy_to_host(self) -> Self:
        space = copy.copy(super().copy_to_host())
        space._textures = self._textures.copy_to_host()
        return space

    def prepare(self, goal: Goal) -> None:
        self._textures.prepare(goal)

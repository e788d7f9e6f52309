"""Action spaces, and the conversion of an agent's actions to validated integers."""

from collections.abc import Sequence

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from patch_env.errors import InputError


def to_action_array(actions: ArrayLike, shape: tuple[int, ...], space: Space) -> np.ndarray:
    """Return `actions` as a numeric array of `shape`, [envs, ...]. Axes of length 1 may differ."""
    try:
        values = np.asarray(actions.detach().cpu() if hasattr(actions, "detach") else actions)
    except ValueError:  # The nested sequences have different lengths.
        values = np.empty(0)
    has_shape = [length for length in shape if length != 1] == list(values.squeeze().shape)
    if not has_shape or values.dtype.kind not in "uif":
        raise InputError(
            f"action must be numbers in {space}, for {shape[0]} env(s); "
            f"got {values.dtype} of shape {values.shape}"
        )
    return values.reshape(shape)


def require_valid_actions(values: np.ndarray, is_valid: np.ndarray, space: Space) -> None:
    """Raise for the first row of `values` that has a false element in `is_valid`."""
    if np.count_nonzero(is_valid) < is_valid.size:
        invalid = values[np.argmin(is_valid.reshape(len(values), -1).all(1))]
        raise InputError(f"action must be in {space}; got {np.array2string(invalid, threshold=30)}")


def to_integers(
    values: np.ndarray, sizes: np.ndarray, is_continuous: bool, space: Space
) -> np.ndarray:
    """Return actions [rows, numbers] as integers below `sizes`. [-1, 1] is cut into equal bins."""
    if is_continuous:
        require_valid_actions(values, np.abs(values) <= 1 + 1e-6, space)
        return ((values.astype(np.float64) + 1) / 2 * sizes).astype(np.int64).clip(0, sizes - 1)
    if values.dtype.kind == "f":
        require_valid_actions(values, (values % 1 == 0) & (np.abs(values) < sizes), space)
    integers = values.astype(np.int64)
    require_valid_actions(values, integers.view(np.uint64) < sizes, space)  # Negatives wrap around.
    return integers


def require_actions_in_space(values: np.ndarray, space: Space) -> None:
    """Raise unless every row of `values` is in `space`: discrete, or a Box in [-1, 1]."""
    if isinstance(space, spaces.Discrete):
        to_integers(values, np.asarray(space.n), False, space)
    elif isinstance(space, spaces.MultiDiscrete):
        to_integers(values, space.nvec, False, space)
    else:
        require_valid_actions(values, np.abs(values) <= 1 + 1e-6, space)


class ActionReader:
    """Reads the actions of steps that each choose the next `width` numbers of an episode.

    Args:
        sizes: how many values each number of an episode can take.

    Attributes:
        space: the Gymnasium space of one step's action.
    """

    def __init__(self, sizes: Sequence[int], width: int, is_continuous: bool) -> None:
        self.sizes = np.array(sizes)
        self.width = width
        self.is_continuous = is_continuous
        self.space: Space
        if is_continuous:
            self.space = spaces.Box(-1, 1, (width,), np.float32)
        elif width == 1:
            self.space = spaces.Discrete(max(sizes))
        else:
            self.space = spaces.MultiDiscrete(self.sizes[:width])

    def read(self, actions: ArrayLike, cursor: np.ndarray) -> np.ndarray:
        """Return int [rows, width], for rows that have already chosen `cursor` [rows] numbers."""
        values = to_action_array(actions, (len(cursor), self.width), self.space)
        if self.width > 1:  # Every step has the same sizes.
            return to_integers(values, self.sizes[: self.width], self.is_continuous, self.space)
        sizes = self.sizes[cursor, None]
        if self.is_continuous:
            return to_integers(values, sizes, True, self.space)
        # Every action of the space must be legal. Clipping would bias them to the last value.
        return to_integers(values, self.sizes.max(), False, self.space) % sizes

    def compute_masks(self, cursor: np.ndarray) -> np.ndarray:
        """Return sb3-contrib's masks, bool [rows, values]: false where a value wraps around."""
        if self.is_continuous:
            raise InputError("action_masks() needs action='discrete'")
        if self.width == 1:
            return np.arange(self.sizes.max()) < self.sizes[cursor % len(self.sizes), None]
        return np.ones((len(cursor), self.sizes[: self.width].sum()), bool)

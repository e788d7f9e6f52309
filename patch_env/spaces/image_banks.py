"""The images that patches are cut from, for many goals, in one array that a batch can index."""

import math
from collections.abc import Callable, Hashable

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from patch_env.objective import UNTARGETED, Goal
from patch_env.patches import to_device

MAX_CACHED_BYTES = 2**28
"""Once the loaded banks exceed this size, they are dropped and loaded again as needed."""

_NOT_LOADED = -1


class ImageBanks[Key: Hashable]:
    """A bank holds the images that one goal's actions choose from.

    Banks are loaded into host memory. A crop on an accelerator first uploads, in one transfer,
    those that are not there yet.

    Args:
        select_bank: from a goal to its bank's key. It may depend on the target or, if untargeted,
            on the label. Goals with equal keys use one bank.
        load_bank: from a key to uint8 of `bank_shape`, (images, 3, height, width).
        crop_size: the (height, width) of a crop.
    """

    def __init__(
        self,
        select_bank: Callable[[Goal], Key],
        load_bank: Callable[[Key], Tensor],
        class_count: int,
        bank_shape: tuple[int, ...],
        crop_size: tuple[int, int],
    ) -> None:
        self._arguments = (select_bank, load_bank, class_count, bank_shape, crop_size)
        self._select_bank = select_bank
        self._load_bank = load_bank
        self._class_count = class_count
        self._crop_size = crop_size
        self._capacity = MAX_CACHED_BYTES // max(1, math.prod(bank_shape)) + 1
        self._slot_by_key: dict[Key, int] = {}
        # Indexed by an untargeted goal's label, or by `class_count` plus the target.
        self._slot_by_goal = np.full(2 * class_count, _NOT_LOADED, np.int32)
        self._device_banks: dict[torch.device, Tensor] = {}
        self._set_banks(np.empty((1, *bank_shape), np.uint8))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy or a pickle starts with no bank loaded."""
        return ImageBanks, self._arguments

    def _set_banks(self, banks: np.ndarray) -> None:
        """Store `banks`, and a view [slots, images, 3, top, left, height, width] of all crops."""
        self._banks = banks
        self._crops = sliding_window_view(banks, self._crop_size, (3, 4))

    def _load(self, goal: Goal) -> int:
        """Return the slot of the goal's bank, and load the bank if it is new."""
        key = self._select_bank(goal)
        if key not in self._slot_by_key:
            slot = len(self._slot_by_key)
            if slot == len(self._banks):
                self._set_banks(np.concatenate([self._banks, np.empty_like(self._banks)]))
            self._banks[slot] = self._load_bank(key).numpy()
            self._slot_by_key[key] = slot
        return self._slot_by_key[key]

    def _find_slots(self, goals: np.ndarray) -> np.ndarray:
        labels, targets = goals.T
        goal_indices = np.where(targets == UNTARGETED, labels, targets + self._class_count)
        slots = self._slot_by_goal[goal_indices]
        if not np.count_nonzero(slots == _NOT_LOADED):
            return slots
        if len(self._slot_by_key) > self._capacity:
            self._slot_by_key.clear()
            self._device_banks.clear()
            self._slot_by_goal[:] = _NOT_LOADED
        for row in np.unique(goal_indices, return_index=True)[1]:
            if self._slot_by_goal[goal_indices[row]] == _NOT_LOADED:
                self._slot_by_goal[goal_indices[row]] = self._load(Goal(*goals[row].tolist()))
        return self._slot_by_goal[goal_indices]

    def _get_banks_on(self, device: torch.device) -> Tensor:
        """Return every loaded bank on `device`, and upload only those that it lacks."""
        banks = self._device_banks.get(device)
        uploaded_count = 0 if banks is None else len(banks)
        if banks is None or uploaded_count < len(self._slot_by_key):
            new_banks = to_device(self._banks[uploaded_count : len(self._slot_by_key)], device)
            banks = new_banks if banks is None else torch.cat([banks, new_banks])
            self._device_banks[device] = banks
        return banks

    def get(self, goal: Goal) -> Tensor:
        """Return a copy of the goal's bank, on the CPU."""
        slot = self._find_slots(np.array([goal])).item()
        return torch.from_numpy(self._banks[slot].copy())

    def crop(
        self,
        goals: np.ndarray,
        image_indices: np.ndarray,
        top: np.ndarray,
        left: np.ndarray,
        device: torch.device,
    ) -> Tensor:
        """Return uint8 [batch, patches, 3, height, width]. The indices are [batch, patches]."""
        slots = self._find_slots(goals)[:, None]
        if device.type == "cpu":  # NumPy's indexing has far less overhead.
            return torch.from_numpy(self._crops[slots, image_indices, :, top, left])
        height, width = self._crop_size
        crops = self._get_banks_on(device).unfold(3, height, 1).unfold(4, width, 1)
        index = np.stack(np.broadcast_arrays(slots, image_indices, top, left))
        slot_index, image_index, top_index, left_index = to_device(index, device)
        return crops[slot_index, image_index, :, top_index, left_index]

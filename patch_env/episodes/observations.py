"""The vector, image and dict observations of a placement episode."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from patch_env.episodes.batch import MixedObservations
from patch_env.episodes.dynamics import EpisodeDynamics
from patch_env.episodes.resizing import resize_images
from patch_env.objective import UNTARGETED
from patch_env.patches import CPU, to_device
from patch_env.scoring.batching import ACCELERATOR_BATCH_SIZE, split_rows

IMAGE_SIDE = 64
"""Above the 36 px that Stable-Baselines3's CNN needs, and small enough for replay buffers."""

MAX_PAINTED_ROWS = 64
"""Bounds the memory that full-size images take on a CPU, before they are downscaled."""


class Observer:
    """Builds observations of one `kind`: "vector", "image" or "dict".

    Args:
        paint_rows: from rows and a device to their images there, uint8 [rows, 3, height, width].
        get_goals: from rows to their goals, int [rows, 2].
    """

    def __init__(
        self,
        kind: str,
        dynamics: EpisodeDynamics,
        class_count: int,
        paint_rows: Callable[[np.ndarray, torch.device], Tensor],
        get_goals: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._kind = kind
        self._dynamics = dynamics
        self._class_count = class_count
        self._paint_rows = paint_rows
        self._get_goals = get_goals
        self.space = self._create_space(kind)

    def _create_space(self, kind: str) -> Space:
        if kind == "vector":
            dynamics = self._dynamics
            return spaces.Box(dynamics.vector_low, 1, (dynamics.vector_length,), np.float32)
        if kind == "image":
            return spaces.Box(0, 255, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
        subspaces: dict[str, Space] = {
            "vector": self._create_space("vector"),
            "image": self._create_space("image"),
            "label": spaces.Discrete(self._class_count),
            "target": spaces.Discrete(self._class_count + 1),
        }
        return spaces.Dict(subspaces)

    def observe(self, rows: np.ndarray, device: torch.device) -> MixedObservations:
        """Return arrays [rows, ...]. If `device` is an accelerator, images are tensors there."""
        if self._kind == "vector":
            return self._dynamics.observe_vector(rows)
        images = self._observe_images(rows, device)
        if self._kind == "image":
            return images
        labels, targets = self._get_goals(rows).T
        return {
            "vector": self._dynamics.observe_vector(rows),
            "image": images,
            "label": labels,
            "target": np.where(targets == UNTARGETED, self._class_count, targets),
        }

    def _observe_images(self, rows: np.ndarray, device: torch.device) -> np.ndarray | Tensor:
        """Return uint8 [rows, IMAGE_SIDE, IMAGE_SIDE, 3]."""
        chunk_size = MAX_PAINTED_ROWS if device == CPU else ACCELERATOR_BATCH_SIZE
        chunks = (rows[chunk] for chunk in split_rows(len(rows), chunk_size))
        images = torch.cat(
            [resize_images(self._paint_rows(chunk, device), IMAGE_SIDE) for chunk in chunks]
        )
        if self._kind == "image" and (progress := self._dynamics.progress) is not None:
            levels = np.rint(255 * progress[rows, None, None].astype(np.float32))
            images[:, -1] = to_device(levels.astype(np.uint8), device)  # The last pixel row.
        return images.numpy() if device == CPU else images

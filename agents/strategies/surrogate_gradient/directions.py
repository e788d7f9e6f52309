"""Directions in which to change a patch's pixels, from the gradients of surrogate models."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patch_env.dictionary.surrogate import Surrogate, compute_target_margins
from patch_env.objective import UNTARGETED, compute_log_odds
from patch_env.patches import to_unit

GRADIENTS_PER_PASS = 4
"""On a CPU a batch of this many windows takes less than twice the time of one."""

WINDOW_MARGIN = 48
"""A window's side exceeds the patch's by at least this many pixels."""

WINDOW_STRIDE = 32
"""A window's side is a multiple of this, the total stride of most models."""

MIN_WINDOW_SIDE = 96

MAX_COMPONENT = 2.0
"""In units of a direction's root mean square. A few large components would dominate a step."""


def normalize_directions(gradients: Tensor) -> Tensor:
    """Scale each of `gradients` [..., 3, side, side] to unit root mean square, and clip it."""
    root_mean_square = gradients.square().mean((-3, -2, -1), keepdim=True).sqrt()
    return (gradients / root_mean_square).nan_to_num().clamp(-MAX_COMPONENT, MAX_COMPONENT)


class DirectionSampler:
    """One surrogate model's gradients for a patch at a fixed position.

    Each gradient is taken in a small window of the image, at a random offset from the patch. That
    is cheaper than the whole image, and gives a different direction for each query.

    Args:
        image: uint8 [3, height, width], without the patch.
        position: the patch's top row and left column.
        target: in the model's classes; None if untargeted.
    """

    def __init__(
        self,
        model: Surrogate,
        image: Tensor,
        position: np.ndarray,
        target: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._model = model
        self._image = to_unit(image.cpu())
        self._position = position
        self._target = target
        self._rng = rng
        self._torch_rng = torch.Generator().manual_seed(int(rng.integers(2**63)))
        self._directions: list[Tensor] = []

    def sample(self, patch: Tensor) -> Tensor:
        """Return a direction for `patch`, [3, side, side] in [0, 1], of unit root mean square.

        It may be for the patch of an earlier call: the gradients are smooth, and steps are small.
        """
        if not self._directions:
            self._directions = list(self._compute_directions(patch))
        return self._directions.pop()

    @torch.enable_grad()
    def _compute_directions(self, patch: Tensor) -> Tensor:
        patches = patch.repeat(GRADIENTS_PER_PASS, 1, 1, 1).requires_grad_()
        window_side = WINDOW_STRIDE * math.ceil((patch.shape[-1] + WINDOW_MARGIN) / WINDOW_STRIDE)
        window_side = max(MIN_WINDOW_SIDE, window_side)
        windows = torch.stack([self._sample_window(copy, window_side) for copy in patches])
        inputs = _resize(windows, self._model.choose_input_size(window_side))
        compute_objective = self._objective
        with self._model.lock:
            objective = compute_objective(self._model.compute_logits(inputs, self._torch_rng))
            (gradients,) = torch.autograd.grad(objective.sum(), patches)
        is_clipped = ((patch <= 0) & (gradients < 0)) | ((patch >= 1) & (gradients > 0))
        return normalize_directions(gradients.masked_fill(is_clipped, 0))

    def _sample_window(self, patch: Tensor, window_side: int) -> Tensor:
        """Return a crop of the image that contains `patch`, of at most `window_side` pixels."""
        side = patch.shape[-1]
        image_size = np.array(self._image.shape[1:])
        window_size = image_size.clip(max=window_side)
        corner = self._position - self._rng.integers(window_size - side + 1)
        corner = corner.clip(0, image_size - window_size)
        top, left = corner
        height, width = window_size
        window = self._image[:, top : top + height, left : left + width].clone()
        row, column = self._position - corner
        window[:, row : row + side, column : column + side] = patch
        return window

    @cached_property
    def _objective(self) -> Callable[[Tensor], Tensor]:
        """From logits [GRADIENTS_PER_PASS, classes] to the values to raise."""
        if self._target is not None:
            targets = torch.full((GRADIENTS_PER_PASS,), self._target)
            return partial(compute_target_margins, targets=targets)
        # The model's own class for the image serves a victim with any classes.
        clean_image = _resize(self._image[None], self._model.source.size)
        with torch.no_grad(), self._model.lock:
            label = int(self._model.compute_logits(clean_image, self._torch_rng).argmax())
        return partial(compute_log_odds, goals=[(label, UNTARGETED)] * GRADIENTS_PER_PASS)


def _resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bilinear", antialias=True)

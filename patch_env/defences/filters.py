"""Defences that transform each image before the classifier gets it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from patch_env.errors import InputError
from patch_env.patches import CPU
from patch_env.torch_state import get_module_device

MAX_FILTERED_LEVEL = 16
"""A user's filter that returns a larger value has scaled its output to 0 to 255."""


@dataclass(frozen=True)
class Filter:
    """A function from images [batch, 3, height, width] in [0, 1] to the same.

    Attributes:
        is_user_defined: whether it is the user's, which may be random or leave torch.
        device: where a user's function gets its images. A module with weights gets them on its
            own device, and a built-in filter wherever they are.
        is_straight_through: whether the backward pass treats it as the identity.
    """

    name: str
    function: Callable[[Tensor], object]
    is_user_defined: bool
    device: torch.device = CPU
    is_straight_through: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        """Return the filtered `images` as float32, on the device that they came from."""
        if self.is_straight_through and images.requires_grad:
            # The function may write to its input.
            return self._apply(images.detach().clone()).detach() + (images - images.detach())
        return self._apply(images)

    def _apply(self, images: Tensor) -> Tensor:
        if self.is_user_defined:
            output = self.function(images.to(get_module_device(self.function) or self.device))
        else:
            output = self.function(images)
        shape = tuple(getattr(output, "shape", ()))
        if shape == images.shape:
            filtered = torch.as_tensor(output)
            is_byte_scaled = self.is_user_defined and filtered.max() > MAX_FILTERED_LEVEL
            if filtered.is_floating_point() and not is_byte_scaled:
                return filtered.float().to(images.device)
        raise InputError(
            f"defence {self.name} must return floats in [0, 1], of the shape that it got, "
            f"{tuple(images.shape)}; got {getattr(output, 'dtype', type(output))} {shape}"
        )

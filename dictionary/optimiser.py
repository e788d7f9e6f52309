"""Gradient descent on patches, in either of two parameterisations. Every builder uses it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

LossFunction = Callable[[Tensor], Tensor]
"""From patches, [..., 3, height, width] in [0, 1], to a scalar."""

OptimiserFactory = Callable[[list[Tensor]], torch.optim.Optimizer]

PYRAMID_LEVEL_COUNT = 5


class Parameterisation(ABC):
    """Patches as a differentiable function of `parameters`."""

    parameters: list[Tensor]

    @abstractmethod
    def render(self) -> Tensor:
        """Return the patches, [..., 3, height, width] in [0, 1]."""

    def accumulate_gradients(self, compute_loss: LossFunction) -> None:
        """Add the loss's gradient to `parameters`, and to no weight of a model."""
        compute_loss(self.render()).backward(inputs=self.parameters)

    @abstractmethod
    def clamp_parameters(self) -> None:
        """Move `parameters` back into their valid range after a step."""


class NormalisedPixels(Parameterisation):
    """Pixels as (pixel - mean) / std, the space that published learning rates refer to.

    Args:
        initial_values: [..., 3, height, width], normalised.
        mean, std: broadcastable to that shape.
    """

    def __init__(self, initial_values: Tensor, mean: Tensor, std: Tensor) -> None:
        self._values = initial_values.clone().requires_grad_()
        self._mean = mean
        self._std = std
        self.parameters = [self._values]
        self.clamp_parameters()

    def render(self) -> Tensor:
        return self._values * self._std + self._mean

    def clamp_parameters(self) -> None:
        self._values.detach().clamp_(-self._mean / self._std, (1 - self._mean) / self._std)


class ImagePyramid(Parameterisation):
    """Square patches, each the sigmoid of a sum of several resolutions. They start near gray.

    `parameters[0]` is [count, 3, side, side], and each further level has half the resolution.
    """

    def __init__(self, count: int, side: int, rng: torch.Generator) -> None:
        self._side = side
        self.parameters = []
        for level in range(PYRAMID_LEVEL_COUNT):
            level_side = math.ceil(side / 2**level)
            noise = torch.randn(count, 3, level_side, level_side, generator=rng, device=rng.device)
            self.parameters.append((0.1 * noise).requires_grad_())

    def _compute_pixel_logits(self) -> Tensor:
        upsampled = [
            functional.interpolate(level, self._side, mode="bilinear") for level in self.parameters
        ]
        return torch.stack(upsampled).sum(0)

    def render(self) -> Tensor:
        return self._compute_pixel_logits().sigmoid()

    def accumulate_gradients(self, compute_loss: LossFunction) -> None:
        """Each patch's gradient is scaled to unit norm, so that no model outweighs another."""
        pixel_logits = self._compute_pixel_logits()
        (gradient,) = torch.autograd.grad(compute_loss(pixel_logits.sigmoid()), pixel_logits)
        pixel_logits.backward(functional.normalize(gradient.flatten(1)).view_as(gradient))

    def clamp_parameters(self) -> None:
        """The sigmoid makes every value valid."""


class PatchOptimiser:
    """Minimises a loss over `patches` with the torch optimiser that `create_optimiser` returns."""

    def __init__(self, patches: Parameterisation, create_optimiser: OptimiserFactory) -> None:
        self.patches = patches
        self.step_count = 0
        self._optimiser = create_optimiser(patches.parameters)

    @torch.enable_grad()
    def step(self, compute_loss: LossFunction, learning_rate: float) -> None:
        self._optimiser.zero_grad()
        self.patches.accumulate_gradients(compute_loss)
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._optimiser.step()
        self.patches.clamp_parameters()
        self.step_count += 1

    def get_state(self) -> dict[str, Tensor]:
        """Return parameter i as "i.level", and Adam's state for it as "i.step", "i.exp_avg"..."""
        state: dict[str, Tensor] = {}
        for index, parameter in enumerate(self.patches.parameters):
            tensors = self._optimiser.state[parameter] | {"level": parameter.detach()}
            for name, tensor in tensors.items():
                state[f"{index}.{name}"] = tensor.cpu().contiguous()
        return state

    def set_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore an Adam optimiser exactly from `get_state`."""
        optimiser_state = self._optimiser.state_dict()
        for index, parameter in enumerate(self.patches.parameters):
            parameter.detach().copy_(state[f"{index}.level"])
            optimiser_state["state"][index] = {
                name: state[f"{index}.{name}"] for name in ("step", "exp_avg", "exp_avg_sq")
            }
        self._optimiser.load_state_dict(optimiser_state)
        self.step_count = int(state["0.step"])

"""A trainable copy of a victim, and fixed victims with other weights."""

import copy
import math
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from patch_env.errors import InputError
from patch_env.patches import to_unit
from patch_env.torch_state import has_bfloat16
from patch_env.victims.victim import Victim

FROZEN_STRIDE = 4
"""Layers up to this stride take most of a CNN's backward pass, and have few of its weights."""

MAX_FROZEN_FRACTION = 0.1

type Weights = dict[str, Tensor]


def require_trainable(victim: Victim) -> None:
    """Raise `InputError` unless `victim` is an undefended torch module with weights."""
    if not victim.network.is_torch or not list(victim.network.parameters()):
        raise InputError(
            f"harden needs a torch module with weights, and victim {victim.name} is not one: "
            "pass the module, or a model's name with --checkpoint"
        )
    if victim.defence_names:
        raise InputError(f"harden needs the victim without its defences; got {victim.name}")


def get_module(victim: Victim) -> nn.Module:
    model = victim.network.model
    assert isinstance(model, nn.Module)
    return model


def copy_weights(victim: Victim) -> Weights:
    """Return a state dict on the CPU, without the shared or strided storage of the original."""
    return {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in get_module(victim).state_dict().items()
    }


@torch.no_grad()
def copy_victim(victim: Victim, weights: Mapping[str, Tensor] | None = None) -> Victim:
    """Return a victim like the probed `victim`, on a copy of its module, with `weights` if any."""
    model = copy.deepcopy(get_module(victim)).eval()
    if weights is not None:
        model.load_state_dict(weights)
    preprocessing = victim.network.preprocessing
    return Victim(
        model,
        mean=preprocessing.mean,
        std=preprocessing.std,
        channels=preprocessing.channels,
        channel_order=preprocessing.channel_order,
        classes=victim.classes.count,
        output=victim.classifier.declared.output_kind,
        device=victim.device,
        name=victim.base_name,
    ).create_snapshot()


@torch.no_grad()
def _list_early_parameters(victim: Victim, images: Tensor) -> list[nn.Parameter]:
    """Return the parameters that are used before the first convolution beyond `FROZEN_STRIDE`."""
    parameters: list[nn.Parameter] = []
    early_parameters: list[nn.Parameter] | None = None
    min_height = images.shape[2] // FROZEN_STRIDE - 2  # Unpadded layers lose a few rows.

    def record_layer(module: nn.Module, inputs: object, output: Tensor) -> None:
        nonlocal early_parameters
        is_late = isinstance(module, nn.Conv2d) and 1 < output.shape[2] < min_height
        if is_late and early_parameters is None:
            early_parameters = list(parameters)
        parameters.extend(module.parameters(recurse=False))

    with ExitStack() as hooks:
        for module in get_module(victim).modules():
            hooks.enter_context(module.register_forward_hook(record_layer))
        victim.logits(images)
    return early_parameters or []


class TrainableModel:
    """A copy of `victim` whose later layers have gradients.

    It stays in eval mode: batch statistics of masked images would replace those of clean ones.

    Args:
        sample_pixels: uint8 [batch, 3, height, width], on which the model is checked.
    """

    def __init__(self, victim: Victim, sample_pixels: Tensor) -> None:
        self.victim = copy_victim(victim)
        module = get_module(self.victim)
        all_parameters = [weight for weight in module.parameters() if weight.is_floating_point()]
        self.weight_count = sum(map(torch.numel, all_parameters))
        frozen = set(_list_early_parameters(self.victim, to_unit(sample_pixels)))
        if sum(map(torch.numel, frozen)) > MAX_FROZEN_FRACTION * self.weight_count:
            frozen = set()
        for weight in all_parameters:
            weight.requires_grad_(weight not in frozen)
        self.parameters = [weight for weight in all_parameters if weight.requires_grad]

        # bfloat16 probabilities are too coarse for a loss.
        has_logits = self.victim.probe(sample_pixels[0]).output_format.kind == "logits"
        self._precision = "bfloat16" if has_logits and has_bfloat16(victim.device) else "float32"
        self._memory_format = torch.channels_last
        try:
            self._check_gradients(sample_pixels)
        except RuntimeError, TypeError:  # Such as from `view`, or an operator without bfloat16.
            self._precision = "float32"
            self._memory_format = torch.contiguous_format
            self._check_gradients(sample_pixels)

    def _check_gradients(self, pixels: Tensor) -> None:
        logits = self.compute_logits(pixels)
        if not logits.requires_grad:
            raise InputError(
                f"harden needs gradients, and the scores of victim {self.victim.name} have none"
            )
        torch.autograd.grad(logits.sum(), self.parameters, allow_unused=True)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        """Return float32 logits [batch, classes] for uint8 `pixels` [batch, 3, height, width]."""
        return self.victim.logits(to_unit(self.convert_layout(pixels)), self._precision)

    def convert_layout(self, pixels: Tensor) -> Tensor:
        """Return `pixels` on the model's device, in the fastest memory format that it accepts."""
        return pixels.contiguous(memory_format=self._memory_format).to(self.victim.device)

    def compute_default_learning_rate(self) -> float:
        """Return 3e-4 up to 400,000 weights, and less in proportion to the root of more."""
        return 3e-4 * min(1, math.sqrt(400_000 / self.weight_count))

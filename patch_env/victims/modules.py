"""Traversing and copying torch modules, without changing the original."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()`, several times faster: this runs on every query."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def list_weights(modules: list[nn.Module]) -> list[Tensor]:
    """Return the parameters and buffers that `modules` hold directly."""
    tensors = (chain(module._parameters.values(), module._buffers.values()) for module in modules)
    return [tensor for tensor in chain(*tensors) if tensor is not None]


def copy_sharing_weights[M: nn.Module](model: M) -> M:
    """Return a copy in eval mode whose weights are the original's tensors."""
    weights_by_id = {id(tensor): tensor for tensor in list_weights(list_modules(model))}
    return copy.deepcopy(model, weights_by_id).eval()


def convert_module(model: nn.Module, device: torch.device | None) -> nn.Module:
    """Return `model` if it is float32, usable by autograd and on `device`; else a copy that is.

    A `device` of None leaves every weight on its own device.
    """
    needs_copy = any(
        weight.is_inference()
        or (weight.is_floating_point() and weight.dtype != torch.float32)
        or (device is not None and weight.device != device)
        for weight in list_weights(list_modules(model))
    )
    return copy.deepcopy(model).to(device, torch.float32).eval() if needs_copy else model

"""Changes to a model's backward pass that make its gradients transfer better, or run faster."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

SIGMOID_SHARPNESS = 4.0
"""An activation's derivative is replaced by sigmoid(SIGMOID_SHARPNESS * input / std(input))."""

BRANCH_GRADIENT_SCALE = 0.7
"""Scales a residual branch's gradient, because that of the skip connections transfers better."""

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}
# For each residual block class of timm and torchvision, a submodule on its branch.
_BRANCH_SUBMODULES = {
    "BasicBlock": "conv1",
    "Bottleneck": "conv1",
    "ConvNeXtBlock": "mlp",
    "Block": "mlp",
}


class _SigmoidGradient(torch.autograd.Function):
    """Applies an activation, and uses a sigmoid as its derivative.

    Which units are just below zero is specific to one model. The smoother gradient ignores that,
    which is the largest single gain in transferability.
    """

    @staticmethod
    def forward(inputs: Tensor, activation: Activation) -> Tensor:
        return activation(inputs)

    @staticmethod
    def setup_context(
        context: torch.autograd.function.FunctionCtx, inputs: tuple, output: Tensor
    ) -> None:
        context.save_for_backward(inputs[0])

    @staticmethod
    def backward(
        context: torch.autograd.function.BackwardCFunction, *gradients: Tensor
    ) -> tuple[Tensor, None]:
        (inputs,) = context.saved_tensors
        # Two rows of the batch give a sufficient estimate, at a fraction of the cost.
        std = inputs[:2].float().std().nan_to_num(1).clamp(min=1e-6)
        return (inputs * (SIGMOID_SHARPNESS / std)).sigmoid_().mul_(gradients[0]), None


class _SigmoidGradientActivation(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self._activation = activation

    def forward(self, inputs: Tensor) -> Tensor:
        return _SigmoidGradient.apply(inputs, self._activation)


class _SubsampledConvolution(nn.Module):
    """Computes a strided depthwise convolution at stride 1, and subsamples the output.

    In bfloat16, oneDNN's backward pass for the strided form is tens of times slower.
    """

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._stride = convolution.stride
        self.convolution = convolution
        convolution.stride = (1, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.avg_pool2d(self.convolution(inputs), 1, self._stride)


def _scale_branch_gradient(module: nn.Module, inputs: tuple, output: Tensor) -> None:
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient * BRANCH_GRADIENT_SCALE)


def rewrite_backward_pass(model: nn.Module) -> None:
    """Apply this module's changes to `model` in place. Its outputs stay the same."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if activation := _ACTIVATIONS.get(type(child).__name__):
                setattr(module, name, _SigmoidGradientActivation(activation))
            elif type(child) is nn.Conv2d and child.groups > 1 and max(child.stride) > 1:
                setattr(module, name, _SubsampledConvolution(child))
            if name == _BRANCH_SUBMODULES.get(type(module).__name__):
                child.register_forward_hook(_scale_branch_gradient)

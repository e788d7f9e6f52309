"""A convolution fused with its bias, residual addition and activation."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from patch_env.scoring.incremental.activations import as_maps, as_rows
from patch_env.scoring.incremental.regions import Pair

Clamp = tuple[float, float]
"""An activation that oneDNN can fuse: ReLU is (0, inf) and ReLU6 is (0, 6)."""

Geometry = tuple[Pair, Pair, Pair, int]
"""Padding, stride, dilation and groups, in the order that oneDNN takes them."""

RELU: Clamp = (0.0, torch.inf)
_DEFAULT_GEOMETRY: Geometry = ((0, 0), (1, 1), (1, 1), 1)

_weight_layouts: dict[tuple, bytes] = {}
"""oneDNN's preferred layout for each problem shape. Only packing a weight reveals it."""


def can_fuse(values: Tensor) -> bool:
    """Return whether oneDNN's fused operators apply. They need a CPU, and have no gradients."""
    return values.is_cpu and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()


def apply_epilogue(values: Tensor, residual: Tensor | None, clamp: Clamp | None) -> Tensor:
    """Add `residual` and apply `clamp`, in place unless gradients are enabled."""
    inplace = not torch.is_grad_enabled()
    if residual is not None:
        values = values.add_(residual) if inplace else values + residual
    if clamp == RELU:
        return functional.relu(values, inplace)
    return functional.hardtanh(values, *clamp, inplace) if clamp else values


@dataclass
class Kernel:
    """One fused convolution. On a CPU it calls oneDNN with prepacked weights.

    `torch.nn.functional` repacks the weights on every call, and its matrix products go to MKL,
    which is slower than oneDNN on AMD processors.
    """

    weight: Tensor
    bias: Tensor
    clamp: Clamp | None = None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    _packed_by_layout: dict[bytes, Tensor] = field(default_factory=dict)

    def __call__(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve channels-last `maps`. `residual` may be overwritten."""
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if not can_fuse(maps):
            return apply_epilogue(self._convolve_unfused(maps, geometry), residual, self.clamp)

        operands = (maps, self._get_packed_weight(maps.shape, geometry), self.bias, *geometry)
        if residual is None:
            convolve = torch.ops.mkldnn._convolution_pointwise.default
            if self.clamp is None:
                return convolve(*operands, "none", (), "")
            if self.clamp == RELU:
                return convolve(*operands, "relu", (), "")
            return convolve(*operands, "hardtanh", self.clamp, "")
        # After an addition, ReLU is the only activation that oneDNN fuses.
        activation = "relu" if self.clamp == RELU else None
        convolve_and_add = torch.ops.mkldnn._convolution_pointwise_.binary
        output = convolve_and_add(residual, *operands, "add", 1.0, activation, (), "")
        return output if activation else apply_epilogue(output, None, self.clamp)

    def _get_packed_weight(self, input_shape: torch.Size, geometry: Geometry) -> Tensor:
        """Return the weight in the layout for `input_shape`. Another is up to 100 times slower."""
        key = (self.weight.shape, self.weight.dtype, input_shape, geometry, torch.get_num_threads())
        if _weight_layouts.get(key) not in self._packed_by_layout:
            onednn = torch.ops.mkldnn
            packed = onednn._reorder_convolution_weight(self.weight, *geometry, input_shape)
            _weight_layouts[key] = onednn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._packed_by_layout.setdefault(_weight_layouts[key], packed)
        return self._packed_by_layout[_weight_layouts[key]]

    def _convolve_unfused(self, maps: Tensor, geometry: Geometry) -> Tensor:
        """Convolve on any device, with gradients."""
        is_channels_last = maps.is_contiguous(memory_format=torch.channels_last)
        if is_channels_last and self.weight.shape[2:] == (1, 1) and geometry == _DEFAULT_GEOMETRY:
            rows = functional.linear(as_rows(maps), self.weight.flatten(1), self.bias)
            return as_maps(rows, len(maps), maps.shape[2])
        return functional.conv2d(
            maps, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

"""A plan, and its local layers other than convolutions. Each runs on sparse or dense maps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from patch_env.patches import to_device
from patch_env.scoring.incremental.activations import Activation, as_maps, as_rows, gather_rows
from patch_env.scoring.incremental.regions import Region, Window

# Above these fractions of changed positions, gathering costs more than dense computation.
MAX_SPARSE_FRACTION = 0.9
MAX_SPARSE_FRACTION_MEMORY_BOUND = 0.3


class Output(NamedTuple):
    """The fields of an `Activation` that a layer computes."""

    maps: Tensor
    region: Region | None
    buffer: Tensor | None = None


def merge_regions(*regions: Region | None) -> Region | None:
    """Return the union of `regions`, or None (dense) if any of them is None."""
    sparse = [region for region in regions if region is not None]
    return reduce(Region.merge, sparse) if len(sparse) == len(regions) else None


def propagate_region(region: Region | None, window: Window, is_memory_bound: bool) -> Region | None:
    """Return the changed outputs of `window`, or None if the layer should run densely.

    Args:
        is_memory_bound: whether the layer does little arithmetic for each value that it reads.
    """
    max_fraction = MAX_SPARSE_FRACTION_MEMORY_BOUND if is_memory_bound else MAX_SPARSE_FRACTION
    output = region.propagate(window) if region else None
    return output if output and 0 < output.changed_fraction <= max_fraction else None


@dataclass
class Layer:
    """A step of a plan. It is called with the activations of the layers that `inputs` names."""

    inputs: list[str]

    @property
    def reads_base(self) -> bool:
        """Whether it needs its inputs' cached values on the base images."""
        return True

    def __call__(self, *inputs: Activation) -> Output:
        raise NotImplementedError

    def convert_weights(self, dtype: torch.dtype) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                setattr(self, name, value.to(dtype))


@dataclass
class Pointwise(Layer):
    """Any function that is independent across positions: an activation, a sum, a concatenation.

    Attributes:
        kind: set for the two functions that `rewrites` recognises.
        affine: the scale and the shift, each [channels], if it is a batch norm.
    """

    function: Callable[..., Tensor]
    kind: Literal["cat", "relu"] | None = None
    affine: tuple[Tensor, Tensor] | None = None

    @property
    def reads_base(self) -> bool:
        return len(self.inputs) > 1

    def __call__(self, *inputs: Activation) -> Output:
        region = merge_regions(*(value.region for value in inputs))
        maps = self.function(*(value.expand_to(region) for value in inputs))
        return Output(maps.to(inputs[0].maps.dtype), region)  # Its constants stay in float32.


@dataclass
class ChannelClamp(Layer):
    """Selects the input's last `len(low)` channels, and clamps each to its `low` and `high`."""

    low: Tensor
    high: Tensor

    @property
    def reads_base(self) -> bool:
        return False

    def __call__(self, *inputs: Activation) -> Output:
        (value,) = inputs
        rows = as_rows(value.maps)[:, -len(self.low) :].clamp(self.low, self.high)
        return Output(as_maps(rows, len(value.maps), value.maps.shape[2]), value.region)


@dataclass
class Append(Layer):
    """A concatenation that appends its second input's channels to its first input, in place.

    Attributes:
        final_channel_count: that of the last concatenation in the chain, which sizes the buffer.
    """

    final_channel_count: int

    def __call__(self, *inputs: Activation) -> Output:
        prefix, suffix = inputs
        region = merge_regions(prefix.region, suffix.region)
        suffix_maps = suffix.expand_to(region)
        if torch.is_grad_enabled():
            return Output(torch.cat([prefix.expand_to(region), suffix_maps], 1), region)
        suffix_rows = as_rows(suffix_maps)
        row_count = len(suffix_rows)
        prefix_channel_count = prefix.maps.shape[1]
        buffer = prefix.buffer
        inner = prefix.region
        # If the region only gained rows at its end, the buffer's rows are still valid.
        has_grown = inner and region and inner is not region and inner.find_rows_in(region) is None
        if buffer is None or len(buffer) < row_count or not (inner is region or has_grown):
            capacity = 4 * row_count if region else row_count
            buffer = suffix_rows.new_empty(capacity, self.final_channel_count)
            buffer[:row_count, :prefix_channel_count] = as_rows(prefix.expand_to(region))
        elif inner and region and has_grown:
            assert prefix.base is not None
            unchanged = gather_rows(prefix.base, region.cache_rows[inner.count :])
            buffer[inner.count : row_count, :prefix_channel_count] = unchanged
        rows = buffer[:row_count, : prefix_channel_count + suffix_rows.shape[1]]
        rows[:, prefix_channel_count:] = suffix_rows
        return Output(as_maps(rows, len(suffix_maps), suffix_maps.shape[2]), region, buffer)


@dataclass
class Pool(Layer):
    """Max or average pooling. `function` is the model's own call, for dense maps."""

    function: Callable[[Tensor], Tensor]
    window: Window
    is_max: bool

    def __call__(self, *inputs: Activation) -> Output:
        (value,) = inputs
        windows_overlap = self.window.kernel != self.window.stride
        region = propagate_region(value.region, self.window, is_memory_bound=windows_overlap)
        if region is None or value.region is None:
            return Output(self.function(value.expand_to(None)), None)
        indices = value.region.find_window_taps(self.window, region)
        if self.is_max:
            rows = gather_rows(value.build_table(indices, -torch.inf), indices.taps).amax(1)
        else:
            taps = to_device(indices.taps, value.maps.device)
            rows = functional.embedding_bag(taps, value.build_table(indices, 0), mode="sum")
            rows = rows.div_(taps.shape[1])
        return Output(as_maps(rows), region)


@dataclass
class Plan:
    """A model, split before its first layers that mix all positions.

    Attributes:
        input_name: the name of the image.
        layers: the local layers in execution order, by the name of their output.
        shapes: (channels, height, width) of the input and of each layer's output.
        tail_inputs: the names of the outputs that `tail` takes.
        tail: the rest of the model.
        multiplications, local_multiplications: for one image, in total and before the tail.
        prefix_of: maps an output that is the first channels of another to that other's name.
    """

    input_name: str
    layers: dict[str, Layer]
    shapes: dict[str, tuple[int, ...]]
    tail_inputs: list[str]
    tail: fx.GraphModule
    multiplications: int
    local_multiplications: int
    prefix_of: dict[str, str] = field(default_factory=dict)

"""A convolution on sparse or dense maps, by the cheapest of four methods.

direct: the kernel on the maps as they are, if they are dense or the kernel is 1 x 1.
im2col: gather each changed output's taps, then multiply by the flattened weights.
delta: add the convolution of the input's changes to the cached output.
Winograd: F(4 x 4, 3 x 3) on the tiles that contain a changed output.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn import functional

from patch_env.patches import to_device
from patch_env.scoring.incremental.activations import Activation, as_maps, as_rows, gather_rows
from patch_env.scoring.incremental.kernels import Clamp, Kernel, apply_epilogue, can_fuse
from patch_env.scoring.incremental.layers import Layer, Output, merge_regions, propagate_region
from patch_env.scoring.incremental.regions import Region, Window
from patch_env.scoring.incremental.winograd import Winograd

MIN_WINOGRAD_CHANNELS = 64
"""With fewer input or output channels, the transforms cost more than they save."""

MIN_WINOGRAD_OUTPUTS = 80
"""With fewer output positions, reading weights four times as large costs more than it saves."""


@dataclass
class Convolution(Layer):
    """A convolution with its batch norm and activation folded in. A second input is a residual.

    Attributes:
        allows_winograd: whether it may use Winograd's method, whose rounding error is larger.
        owns_residual: whether it may overwrite the residual, because no later layer reads it.
        base: its cached output on the base images, if it `uses_deltas`.
    """

    weight: Tensor
    bias: Tensor
    window: Window
    groups: int
    clamp: Clamp | None = None
    allows_winograd: bool = True
    owns_residual: bool = False
    base: Tensor | None = None

    @property
    def is_pointwise(self) -> bool:
        window = self.window
        return window.kernel == window.stride == (1, 1) and window.padding == (0, 0)

    @property
    def reads_base(self) -> bool:
        return len(self.inputs) > 1 or not self.is_pointwise

    @cached_property
    def _is_standard(self) -> bool:
        """Whether it has no stride, dilation or groups."""
        return self.window.stride == self.window.dilation == (1, 1) and self.groups == 1

    @cached_property
    def _supports_winograd(self) -> bool:
        is_wide = min(self.weight.shape[:2]) >= MIN_WINOGRAD_CHANNELS
        is_3x3 = self.window.kernel == (3, 3)
        return self.allows_winograd and self._is_standard and is_3x3 and is_wide

    @cached_property
    def uses_deltas(self) -> bool:
        """Whether it is linear and at least halves the channels, so that deltas move less data."""
        is_linear = self._is_standard and self.clamp is None and len(self.inputs) == 1
        halves_channels = 2 * self.weight.shape[0] <= self.weight.shape[1]
        return is_linear and halves_channels and not (self.is_pointwise or self._supports_winograd)

    @cached_property
    def _direct_kernel(self) -> Kernel:
        window = self.window
        geometry = (window.stride, window.padding, window.dilation, self.groups)
        return Kernel(self.weight, self.bias, self.clamp, *geometry)

    @cached_property
    def _im2col_kernel(self) -> Kernel:
        if self.groups > 1:  # Each output's taps are consecutive pixels of an image of height 1.
            weight = self.weight.flatten(2)[:, :, None]
            return Kernel(weight, self.bias, self.clamp, (1, weight.shape[3]), groups=self.groups)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)[:, :, None, None]
        return Kernel(weight, self.bias, self.clamp)

    @cached_property
    def _delta_kernel(self) -> Kernel:
        """Multiplies each input row by the weights of every tap."""
        weight = self.weight.permute(2, 3, 0, 1).flatten(0, 2)[:, :, None, None]
        return Kernel(weight, weight.new_zeros(len(weight)))

    @cached_property
    def _winograd(self) -> Winograd:
        return Winograd(self.weight, self.bias)

    def __call__(self, *inputs: Activation) -> Output:
        value, *residuals = inputs
        region = value.region
        if not self.is_pointwise:
            region = propagate_region(region, self.window, is_memory_bound=self.groups > 1)
        residual_maps = None
        for residual in residuals:  # At most one.
            region = merge_regions(region, residual.region)
            residual_maps = residual.expand_to(region)
            if residual_maps is residual.maps and not self.owns_residual:
                residual_maps = residual_maps.clone()

        batch_size = len(value.region.mask if value.region else value.maps)
        output_count = region.count if region else batch_size * math.prod(self.window.output_size)
        is_large = output_count >= MIN_WINOGRAD_OUTPUTS
        if self._supports_winograd and is_large and can_fuse(value.maps):
            maps = self._convolve_tiles(value, region)
            return Output(apply_epilogue(maps, residual_maps, self.clamp), region)
        if region is None or value.region is None or self.is_pointwise:
            return Output(self._direct_kernel(value.expand_to(region), residual_maps), region)
        if self.uses_deltas:
            return Output(self._convolve_deltas(value, value.region, region), region)
        indices = value.region.find_window_taps(self.window, region)
        taps = gather_rows(value.build_table(indices, 0), indices.taps)
        maps = as_maps(taps.flatten(1) if self.groups == 1 else taps.flatten(0, 1))
        return Output(self._im2col_kernel(maps, residual_maps), region)

    def _convolve_tiles(self, value: Activation, region: Region | None) -> Tensor:
        """Return the output on `region`, by Winograd's method, before the residual and clamp."""
        source = value.region or Region.create_full(len(value.maps), *value.maps.shape[2:])
        output = region or Region.create_full(len(source.mask), *self.window.output_size)
        indices, output_rows = source.find_tile_taps(self.window, output)
        rows = self._winograd(value.build_table(indices, 0), indices.taps)
        if region is None:
            return as_maps(gather_rows(rows, output_rows[: output.count]), *output.mask.shape)
        return as_maps(gather_rows(rows, output_rows))

    def _convolve_deltas(self, value: Activation, source: Region, region: Region) -> Tensor:
        """Return the cached output on `region`, plus the convolution of the changes in `source`."""
        assert value.base is not None
        assert self.base is not None
        deltas = as_rows(value.maps) - gather_rows(value.base, source.cache_rows)
        products = as_rows(self._delta_kernel(as_maps(deltas))).view(-1, len(self.weight))
        taps, offsets = source.find_changed_taps(self.window, region)
        sums = functional.embedding_bag(
            to_device(taps, deltas.device), products, to_device(offsets, deltas.device), mode="sum"
        )
        return as_maps(gather_rows(self.base, region.cache_rows).add_(sums))

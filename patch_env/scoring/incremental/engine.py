"""Executing a plan: densely to cache a base image, and sparsely to score patches on it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from patch_env.boxes import compute_coverage
from patch_env.patches import Canvas, Patches, paint_canvases, to_unit
from patch_env.scoring.incremental.activations import Activation, as_maps, as_rows
from patch_env.scoring.incremental.convolution import Convolution
from patch_env.scoring.incremental.layers import Output, Plan
from patch_env.scoring.incremental.regions import Region
from patch_env.scoring.policy import BackendPolicy
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.outputs import extract_scores

CACHE_BYTES = 400 * 2**20

MAX_CHANGED_IMAGES = 1.1
"""The largest total changed area, in whole images, at which the minimum batch is still faster."""

MAX_USEFUL_BATCH_SIZE = 14
"""A model whose minimum batch is larger, such as MobileNetV2, is always faster on ONNX Runtime."""

MAX_COMPUTE_BOUND_BATCH_SIZE = 2
"""A model whose minimum batch is no larger, such as a ResNet, is bound by its arithmetic."""


class Engine:
    """Holds the activations of `slot_count` base images: as many as fit in `CACHE_BYTES`, or 1."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        allows_winograd: bool,
        dtype: torch.dtype,
        policy: BackendPolicy,
    ) -> None:
        self._plan = plan
        self._device = device
        self._dtype = dtype
        self._previous_region: Region | None = None
        overhead = policy.layer_cost * len(plan.layers)
        self._min_batch_size = math.ceil(overhead / max(1, plan.multiplications))
        # An output is freed after its last reader has run.
        self._last_reader = {
            source: name
            for name, layer in plan.layers.items()
            for source in layer.inputs
            if source not in plan.tail_inputs
        }

        cached_names = set(plan.tail_inputs)
        for name, layer in plan.layers.items():
            layer.convert_weights(dtype)
            if layer.reads_base:
                cached_names.update(layer.inputs)
            if isinstance(layer, Convolution):
                layer.allows_winograd = allows_winograd
                layer.owns_residual = self._can_overwrite_residual(name, layer)
                if layer.uses_deltas:
                    cached_names.add(name)

        # A prefix of a concatenation is a view of that concatenation's cache.
        shapes = {
            name: plan.shapes[name]
            for name in (plan.prefix_of.get(name, name) for name in cached_names)
        }
        bytes_per_image = dtype.itemsize * sum(map(math.prod, shapes.values()))
        self.slot_count = int(np.clip(CACHE_BYTES // bytes_per_image, 1, policy.max_cached_images))
        self._cache = {
            name: torch.empty(
                self.slot_count * height * width, channels, dtype=dtype, device=device
            )
            for name, (channels, height, width) in shapes.items()
        }
        for name, concatenation in plan.prefix_of.items():
            self._cache[name] = self._cache[concatenation][:, : plan.shapes[name][0]]
        for name, layer in plan.layers.items():
            if isinstance(layer, Convolution):
                layer.base = self._cache.get(name)

    def _can_overwrite_residual(self, name: str, layer: Convolution) -> bool:
        """Return whether the residual is another convolution's output, with no later reader."""
        residual = layer.inputs[-1]
        return (
            residual != layer.inputs[0]
            and isinstance(self._plan.layers.get(residual), Convolution)
            and self._last_reader.get(residual) == name
        )

    @property
    def is_compute_bound(self) -> bool:
        """Whether `score_images` in bfloat16 is faster than ONNX Runtime in float32."""
        return self._min_batch_size <= MAX_COMPUTE_BOUND_BATCH_SIZE

    def is_faster_than_runtime(self, fractions: np.ndarray) -> bool:
        """Return whether it beats ONNX Runtime on candidates that change these image `fractions`.

        A model with less arithmetic in each layer needs more candidates, and smaller ones.
        """
        if self._min_batch_size > MAX_USEFUL_BATCH_SIZE or len(fractions) < self._min_batch_size:
            return False
        return bool(fractions.mean() * self._min_batch_size <= MAX_CHANGED_IMAGES)

    @reset_torch_modes(gradients=False)
    def bind(self, canvas: Canvas, slot: int) -> None:
        """Cache the activations of `canvas` in `slot`."""

        def cache_output(name: str, maps: Tensor) -> None:
            if name in self._cache:
                self._cache[name].chunk(self.slot_count)[slot].copy_(as_rows(maps))

        image = to_unit(canvas.get_pixels_on(self._device)[None])
        self._run_layers(image.contiguous(memory_format=torch.channels_last), None, cache_output)

    def score(self, canvases: Sequence[Canvas], patches: Patches, slots: np.ndarray) -> Tensor:
        """Return the model's scores for `patches`, none of them empty, on the images in `slots`."""
        images = paint_canvases(canvases, patches, self._device)
        mask = compute_coverage(patches.boxes, *images.shape[2:])
        # An unchanged region keeps its memoized indices.
        region = self._previous_region
        if not (
            region and np.array_equal(region.slots, slots) and np.array_equal(region.mask, mask)
        ):
            region = self._previous_region = Region(mask, slots)
        candidates, offsets = torch.from_numpy(np.stack(np.divmod(region.positions, mask[0].size)))
        pixels = to_unit(images.flatten(2)[candidates, :, offsets].contiguous())
        return self._run_tail(self._run_layers(as_maps(pixels), region), len(images))

    def score_images(self, images: Tensor) -> Tensor:
        """Return the model's scores for whole `images` [batch, 3, height, width], with no cache."""
        maps = to_unit(images.contiguous(memory_format=torch.channels_last))
        return self._run_tail(self._run_layers(maps, None), len(images))

    def _run_tail(self, activations: dict[str, Activation], batch_size: int) -> Tensor:
        # The tail is the model's own code, which may assume float32 and the default layout.
        tail_inputs = (
            activations[name].expand_to(None).float().contiguous()
            for name in self._plan.tail_inputs
        )
        return extract_scores(self._plan.tail(*tail_inputs), batch_size, self._device)

    def _run_layers(
        self,
        maps: Tensor,
        region: Region | None,
        on_output: Callable[[str, Tensor], None] | None = None,
    ) -> dict[str, Activation]:
        """Run the local layers on the input `maps`. The result includes all the tail's inputs."""
        activations: dict[str, Activation] = {}

        def store_output(name: str, output: Output) -> None:
            base = self._cache.get(name)
            activations[name] = Activation(output.maps, output.region, base, output.buffer)
            if on_output:
                on_output(name, output.maps)

        store_output(self._plan.input_name, Output(maps.to(self._dtype), region))
        for name, layer in self._plan.layers.items():
            store_output(name, layer(*(activations[source] for source in layer.inputs)))
            for source in layer.inputs:
                if self._last_reader.get(source) == name:
                    activations.pop(source, None)
        return activations

"""Running a CPU backend in batches, on candidates that the activation cache does not serve."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from patch_env.patches import Canvas, Patches, paint_canvases, to_unit
from patch_env.scoring.batching import (
    CPU_BATCH_SIZE,
    choose_batch_size,
    retry_on_out_of_memory,
    split_rows,
)
from patch_env.scoring.incremental.engine import Engine
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.victim import Victim

if TYPE_CHECKING:
    from patch_env.scoring.runtime import Runtime

# For images of 224 x 224.
DENSE_ENGINE_BATCH_SIZE = 4  # Larger batches fall out of the processor's caches.
RUNTIME_BATCH_SIZE = 64  # The runtime divides it into smaller chunks.


def run_runtime(
    victim: Victim, runtime: Runtime, canvases: Sequence[Canvas], patches: Patches
) -> Tensor:
    """Return the model's scores [batch, classes] from ONNX Runtime, after the victim's filters."""
    max_batch_size = CPU_BATCH_SIZE if victim.filters else RUNTIME_BATCH_SIZE
    batch_size = choose_batch_size(victim, canvases, max_batch_size)
    if batch_size < len(canvases):
        batches = split_rows(len(canvases), batch_size)
        return torch.cat(
            [run_runtime(victim, runtime, canvases[rows], patches[rows]) for rows in batches]
        )
    if not victim.filters:
        return torch.from_numpy(runtime.score(canvases, patches))
    with reset_torch_modes(gradients=False):
        images = victim.apply_filters(to_unit(paint_canvases(canvases, patches)))
    return torch.from_numpy(runtime.score_images(images.numpy()))


def run_engine_densely(
    victim: Victim, engine: Engine, canvases: Sequence[Canvas], patches: Patches
) -> Tensor:
    """Return the model's scores [batch, classes] from whole passes through the engine's kernels."""

    def score_batches(batch_size: int) -> Tensor:
        batches = split_rows(len(canvases), batch_size)
        images = (paint_canvases(canvases[rows], patches[rows]) for rows in batches)
        return torch.cat(list(map(engine.score_images, images)))

    with reset_torch_modes(gradients=False), victim.network.enable_eval_mode():
        return retry_on_out_of_memory(victim, canvases, score_batches, DENSE_ENGINE_BATCH_SIZE)

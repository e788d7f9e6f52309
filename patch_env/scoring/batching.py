"""Batch sizes: bounded by the image size and `batch_limit`, and halved when memory runs out."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from patch_env.patches import Canvas
from patch_env.torch_state import is_out_of_memory
from patch_env.victims.classifier import Classifier
from patch_env.victims.victim import Victim

# Batch sizes are stated for images of this many pixels, and scaled for others.
REFERENCE_PIXEL_COUNT = 224**2
CPU_BATCH_SIZE = 16  # Larger batches fall out of the processor's caches.
ACCELERATOR_BATCH_SIZE = 256

_memory_limits = WeakKeyDictionary[Classifier, int]()
"""The batch size to which an out-of-memory error has limited each classifier."""


def choose_batch_size(victim: Victim, canvases: Sequence[Canvas], cpu_batch_size: int) -> int:
    """Return how many of `canvases` to score in one call. `cpu_batch_size` is for 224 x 224."""
    reference_size = cpu_batch_size if victim.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
    _, height, width = canvases[0].pixels.shape
    scaled_size = max(1, reference_size * REFERENCE_PIXEL_COUNT // (height * width))
    limit = _memory_limits.get(victim.classifier) or victim.batch_limit or scaled_size
    return min(len(canvases), scaled_size, limit)


def retry_on_out_of_memory[T](
    victim: Victim,
    canvases: Sequence[Canvas],
    run: Callable[[int], T],
    cpu_batch_size: int = CPU_BATCH_SIZE,
) -> T:
    """Return `run(batch_size)`. Each out-of-memory error halves the size, for later calls too."""
    while True:
        batch_size = choose_batch_size(victim, canvases, cpu_batch_size)
        try:
            return run(batch_size)
        except (RuntimeError, MemoryError) as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
            _memory_limits[victim.classifier] = batch_size // 2


def split_rows(row_count: int, batch_size: int) -> list[slice]:
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]

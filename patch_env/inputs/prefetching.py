"""Decodes image files in threads, before the tasks that need them."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from patch_env.errors import InputError
from patch_env.inputs.images import ResizeConfig, open_image
from patch_env.inputs.tasks import Task

MAX_THREAD_COUNT = 4


def _decode_image(framing: ResizeConfig | None, task: Task) -> Task:
    # Only Pillow runs here: torch would start a thread pool of its own in each thread.
    if isinstance(task.image, str | os.PathLike):
        with suppress(InputError):  # Whoever opens the file next gets the same error.
            image = open_image(task.image)
            return replace(task, image=framing(image) if framing else image)
    return task


def prefetch_images(
    tasks: Sequence[Task], framing: ResizeConfig | None, ahead_count: int
) -> Generator[Task]:
    """Yield `tasks` with each file's image decoded and resized, up to `ahead_count` in advance."""
    if len(tasks) < 2 or not isinstance(tasks[0].image, str | os.PathLike):
        yield from tasks
        return
    with ThreadPoolExecutor(min(MAX_THREAD_COUNT, os.process_cpu_count() or 1)) as pool:
        try:
            yield from pool.map(partial(_decode_image, framing), tasks, buffersize=ahead_count)
        finally:
            pool.shutdown(cancel_futures=True)

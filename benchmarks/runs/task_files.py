"""Files for tasks whose images are in memory, since a run identifies each image by its file."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from patch_env.benchmarks.runs.jobs import encode_png
from patch_env.inputs.files import write_files
from patch_env.inputs.images import open_image
from patch_env.inputs.tasks import Task


def _store_task_image(task: Task, index: int, directory: Path) -> Task:
    if isinstance(task.image, str | os.PathLike):
        return replace(task, image=task.path.expanduser())
    content = encode_png(open_image(task.image))
    # Named by its content, so that it never overwrites the image of a stored result.
    path = directory / f"{hashlib.sha256(content).hexdigest()[:16]}.png"
    if not path.exists():
        write_files(directory, {path.name: content})
    return replace(task, image=path, name=task.name or f"item {index}")


def store_task_images(tasks: Sequence[Task], directory: Path) -> list[Task]:
    """Return `tasks` with a path as each image. Images in memory are written to `directory`."""
    return [_store_task_image(tasks[index], index, directory) for index in range(len(tasks))]

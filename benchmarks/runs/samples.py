"""Seeded samples of a task list, saved beside the runs that use them."""

import csv
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote_from_bytes

import numpy as np

from patch_env.errors import InputError, require_count
from patch_env.inputs.classes import Classes, ClassLike
from patch_env.inputs.files import is_utf8, read_text, write_files
from patch_env.inputs.tasks import Task

SAMPLE_FILE = "tasks.csv"


def draw_sample(tasks: Sequence[Task], count: int, seed: int, classes: Classes) -> list[Task]:
    """Draw `count` tasks, and a target for each labelled one that has none.

    A smaller sample is a prefix of a larger one with the same seed.
    """
    count = require_count("sample", count)
    rng = np.random.default_rng(require_count("sample seed", seed, None, 0))
    sample = []
    for index in rng.permutation(len(tasks))[:count].tolist():
        task = tasks[index]
        target_offset = int(rng.integers(1, classes.count))
        if task.label is not None and task.target is None:
            label = classes.get_index(task.label, f"label of {task.name}")
            task = replace(task, label=label, target=(label + target_offset) % classes.count)
        sample.append(task)
    return sample


def _format_image_path(image: Path, directory: Path) -> str:
    """The leading "./" keeps a spreadsheet from reading a file name as a formula."""
    try:
        text = f"./{Path(os.path.relpath(image, directory.resolve())).as_posix()}"
    except ValueError:  # On Windows, no relative path leads to another drive.
        text = image.as_posix()
    return text if is_utf8(text) else quote_from_bytes(os.fsencode(text))


def _format_class(value: ClassLike | None, classes: Classes) -> ClassLike | None:
    """An index must not read back as the numeric name of another class."""
    return classes.format_index(value) if isinstance(value, int) else value


def save_sample(tasks: Sequence[Task], directory: Path, classes: Classes) -> None:
    """Write the task list into `directory`, or raise `InputError` if another sample is there."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["image", "label", "target"])
    for task in tasks:
        goal = [_format_class(value, classes) for value in (task.label, task.target)]
        writer.writerow([_format_image_path(task.path, directory), *goal])
    text = buffer.getvalue()
    path = directory / SAMPLE_FILE
    stored_text = read_text(path) if path.exists() else ""
    if stored_text.startswith(text):
        return
    if not text.startswith(stored_text):
        raise InputError(f"{path} holds another sample. Pass a new --out directory")
    write_files(directory, {SAMPLE_FILE: text.encode()})

"""SHA-256 hashes of the content of files, directories, images and task lists."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from patch_env.errors import InputError
from patch_env.inputs.images import ImageLike, open_image
from patch_env.inputs.tasks import Task

MAX_HASHED_ITEMS = 10_000
"""Of a larger collection, such as ImageNet, this many evenly spaced items are read."""

_OUTPUT_MARKER = "run.json"


def _select_indices(item_count: int) -> range:
    return range(0, item_count, max(1, -(-item_count // MAX_HASHED_ITEMS)))


def _hash_values(values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the hash of a file's bytes. A missing file hashes as an empty one."""
    if not path.is_file():
        return hashlib.sha256().hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_input_files(directory: Path) -> list[Path]:
    """Return the files below `directory`, without hidden files, bytecode and runs' outputs."""
    paths: list[Path] = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith((".", "__pycache__"))
            and not Path(parent, name, _OUTPUT_MARKER).exists()
        ]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, paths), key=Path.as_posix)


def hash_path(path: Path) -> str:
    """Return the hash of a file, or of the names, sizes and content of a directory's files."""
    if not path.is_dir():
        return hash_file(path)
    paths = _list_input_files(path)
    listing = [(entry.relative_to(path).as_posix(), entry.stat().st_size) for entry in paths]
    contents = [hash_file(paths[index]) for index in _select_indices(len(paths))]
    return _hash_values((listing, contents))


def hash_image(image: ImageLike) -> str:
    """Return the hash of an image file's bytes, or of an in-memory image's pixels."""
    if isinstance(image, str | os.PathLike):
        return hash_file(Path(image).expanduser())
    decoded = open_image(image)
    return hashlib.sha256(repr(decoded.size).encode() + decoded.tobytes()).hexdigest()


def _describe_task(tasks: Sequence[Task], index: int) -> tuple[str, str, str, str | None]:
    # A dataset's torch augmentations must give the same pixels at every call.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(index)
        task = tasks[index]
    try:
        content_hash = hash_image(task.image)
    except InputError:  # The reset that draws this task raises the error.
        content_hash = None
    return task.name, ascii(task.label), ascii(task.target), content_hash


def hash_tasks(tasks: Sequence[Task]) -> str:
    """Return the hash of the tasks' count, names, labels, targets and image content."""
    indices = _select_indices(len(tasks))
    descriptions = [_describe_task(tasks, index) for index in indices]
    repeated = [_describe_task(tasks, index) for index in indices[:32]]
    if repeated != descriptions[:32]:  # Other random augmentations leave no fixed pixels to hash.
        return _hash_values((len(tasks), [description[:-1] for description in descriptions]))
    return _hash_values((len(tasks), descriptions))

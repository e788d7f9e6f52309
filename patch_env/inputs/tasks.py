"""Task lists, from one image, a CSV file, an image directory or a torch dataset."""

import csv
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self
from unicodedata import normalize
from urllib.parse import unquote_to_bytes

from torch.utils.data import Dataset

from patch_env.errors import InputError
from patch_env.inputs.classes import ClassLike
from patch_env.inputs.datasets import read_item
from patch_env.inputs.files import PathLike, read_text
from patch_env.inputs.hints import AttackHints
from patch_env.inputs.imagenette import IMAGENETTE_PREFIX, fetch_imagenette_directory
from patch_env.inputs.images import ImageLike, get_sample_image_path, list_image_files

CSV_DELIMITERS = ",;\t|"

_COLUMNS = ("image", "label", "target")


@dataclass(frozen=True)
class Task:
    """One image to attack, as the user gave it. Classes are indices, names or WordNet ids.

    Attributes:
        clean_prediction: the victim's class for the unpatched image, if it is already known.
        hints: what an evaluation's earlier stages have found.
    """

    image: ImageLike
    label: ClassLike | None = None
    target: ClassLike | None = None
    name: str = ""
    clean_prediction: int | None = None
    hints: AttackHints = field(default=AttackHints(), repr=False, compare=False)

    @property
    def path(self) -> Path:
        """The image's path. The image must be a file."""
        assert isinstance(self.image, str | os.PathLike)
        return Path(self.image)


TasksLike = PathLike | Sequence[object] | Dataset
"""A CSV file, an image directory, "imagenette:train" or ":val", or a sequence of items."""


def create_task(
    image: ImageLike | None = None, label: ClassLike | None = None, target: ClassLike | None = None
) -> Task:
    """Return the task for `image`, by default the sample image."""
    if image is None:
        return Task(get_sample_image_path(), label, target, get_sample_image_path().name)
    name = str(image) if isinstance(image, str | os.PathLike) else ""
    return Task(image, label, target, name)


def read_tasks(source: TasksLike) -> Sequence[Task]:
    """Return the tasks of `source`. No image is read; a dataset's items are read on access."""
    tasks: Sequence[Task]
    if isinstance(source, str) and source.startswith(IMAGENETTE_PREFIX):
        # A fixed order that mixes the classes, so that every prefix is a representative sample.
        tasks = _read_directory(fetch_imagenette_directory(source))
        tasks = sorted(tasks, key=lambda task: hash_task_names([task]))
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            raise InputError(
                f"tasks must be a CSV file or an image directory; {path} does not exist"
            )
        tasks = _read_directory(path) if path.is_dir() else list(read_task_csv(path))
    elif hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        tasks = _DatasetTasks(source)
    else:
        raise InputError(
            "tasks must be a CSV file, an image directory or a dataset with a length; "
            f"got {type(source).__name__}"
        )
    if not len(tasks):
        raise InputError(f"tasks holds no images: {source}")
    return tasks


def hash_task_names(tasks: Sequence[Task]) -> str:
    """Return a hash of the names and classes of up to 1,000 evenly spaced tasks.

    It fixes the order of Imagenette, and policies of format 2 store it.
    """
    sample = (tasks[index] for index in range(0, len(tasks), len(tasks) // 1000 + 1))
    rows = [(task.name, task.label, task.target) for task in sample]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def _read_directory(directory: Path) -> list[Task]:
    """A subdirectory's name is its images' label. Images directly in `directory` have none."""
    tasks = []
    for path in list_image_files(directory):
        relative_path = path.relative_to(directory)
        label = relative_path.parts[0] if len(relative_path.parts) > 1 else None
        tasks.append(Task(path.absolute(), label, name=relative_path.as_posix()))
    return tasks


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    delimiter: str


def _parse_table(path: Path) -> _Table:
    """The header is the first line with a cell "image", and it determines the delimiter."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    for line_index, line in enumerate(lines):
        if "image" not in line.casefold():
            continue
        for delimiter in CSV_DELIMITERS:
            reader = csv.reader(lines[line_index:], delimiter=delimiter, skipinitialspace=True)
            header = [cell.strip().casefold() for cell in next(reader)]
            if "image" in header:
                return _Table(header, [[cell.strip() for cell in row] for row in reader], delimiter)
    raise InputError(f"tasks file {path} must have a header row: {','.join(_COLUMNS)}")


def _validate_header(path: Path, header: list[str]) -> None:
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise InputError(f"tasks file {path} has two columns named {name}")
    unknown_columns = sorted(set(header) - {*_COLUMNS, ""})
    if unknown_columns and "label" not in header:
        raise InputError(
            f"tasks file {path} has no label column; rename or remove {unknown_columns}"
        )


def read_task_csv(path: Path) -> Iterator[Task]:
    """Yield the rows of a CSV file with the columns image, label and target."""
    try:
        header, rows, delimiter = _parse_table(path)
    except csv.Error as error:
        raise InputError(f"tasks file {path} is not a CSV file: {error}") from error
    _validate_header(path, header)
    for row in rows:
        is_repeated_header = [cell.casefold() for cell in row] == header
        if is_repeated_header or not any(row) or row[0].startswith(("# ", "```")):
            continue
        cells = dict(zip(header, row, strict=False))
        image, label, target = (cells.get(name) or None for name in _COLUMNS)
        if image is None or any(row[len(header) :]) or "\n" in f"{image}{label}{target}":
            raise InputError(
                f"tasks file {path}: expected {delimiter.join(header)}; "
                f"got {delimiter.join(row)[:200]!r}"
            )
        name = image.replace("\\", "/")
        yield Task(_find_image_file(path.absolute().parent, name), label, target, name)


def _find_image_file(directory: Path, name: str) -> Path:
    """Return the first spelling of `name` that exists in `directory`, or else the literal one."""
    spellings = [
        name,
        normalize("NFC", name),
        normalize("NFD", name),  # macOS decomposes accents.
        normalize("NFKC", name),  # This replaces pasted no-break spaces.
        os.fsdecode(unquote_to_bytes(name)),  # `--sample` percent-encodes non-UTF-8 names.
    ]
    paths = [directory / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111
    return next((path for path in paths if path.exists()), paths[0])


class _DatasetTasks(Sequence[Task]):
    """A lazy view of a dataset's items as tasks."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # Copies of an env share their dataset.

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        item = self._dataset[index]
        if isinstance(item, Task):
            return item
        image, label, target = read_item(self._dataset, index, item)
        return Task(image, label, target, f"item {index}")

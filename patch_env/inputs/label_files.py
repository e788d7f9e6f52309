"""Label files for a flat directory, in the forms that ImageNet's validation labels come in."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import scipy.io

from patch_env.errors import InputError
from patch_env.inputs.files import read_text
from patch_env.inputs.tasks import CSV_DELIMITERS, Task, read_task_csv

_SUFFIX = re.compile(r"\.[A-Za-z]{3,4}$")
_LABEL_BEFORE_BOXES = re.compile(r"(n\d+)\s")


def _convert_devkit_labels(labels: list[str], path: Path) -> list[str]:
    """ImageNet's development kit numbers the classes from 1, in its own order. Use WordNet ids."""
    is_devkit = "ground_truth" in path.name or "1000" in labels
    if not (is_devkit and all(map(str.isdecimal, labels))):
        return labels
    meta_path = path.with_name("meta.mat")
    if not meta_path.exists():
        raise InputError(
            f"labels {path} has the development kit's class numbers, which are not the models'. "
            "Keep the kit's meta.mat beside it"
        )
    synsets = scipy.io.loadmat(meta_path, squeeze_me=True)["synsets"]
    wordnet_ids = dict(zip(map(str, synsets["ILSVRC2012_ID"]), synsets["WNID"], strict=True))
    return [wordnet_ids.get(label, f"unknown {label}") for label in labels]


def _list_name_keys(name: str) -> list[str]:
    """Return the forms by which a line may name an image, from the most to the least specific."""
    path = PurePosixPath(normalize("NFKC", name).replace("\\", "/"))
    return [str(path), path.name, _SUFFIX.sub("", path.name)]


def _split_line(line: str, known_keys: set[str]) -> tuple[str, list[str]] | None:
    """Return the image that `line` starts with and the remaining cells, if it names an image."""
    for delimiter in CSV_DELIMITERS:
        name, *cells = _split_cells(line, delimiter)
        if cells and not known_keys.isdisjoint(_list_name_keys(name)):
            return name, cells
    # Both the name and the label may contain spaces.
    for separator in re.finditer(r"\s+", line):
        name = line[: separator.start()]
        if not known_keys.isdisjoint(_list_name_keys(name)):
            return name, [line[separator.end() :]]
    return None


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _select_label(cells: list[str], line: str, path: Path) -> str:
    values = [cell for cell in cells if cell]
    # Kaggle's LOC_val_solution.csv has bounding boxes after the WordNet id.
    if values and (match := _LABEL_BEFORE_BOXES.match(values[0])):
        return match[1]
    if len(values) != 1:
        raise InputError(
            f"labels {path}: expected an image's name and one label; got {line!r:.200}"
        )
    return values[0]


def _iterate_pairs(lines: list[str], known_keys: set[str], path: Path) -> Iterator[tuple[str, str]]:
    """Yield (image name, label) from a table with those two columns, or from `name label` lines."""
    if any({"image", "label"} <= set(re.split(r"\W+", line.casefold())) for line in lines[:10]):
        with suppress(InputError):  # Those two words may be a title, or separated by spaces.
            rows = list(read_task_csv(path))
            yield from ((row.name, str(row.label)) for row in rows if row.label is not None)
            return
    for line in lines:
        if split := _split_line(line, known_keys):
            name, cells = split
            yield name, _select_label(cells, line, path)


def _read_named_labels(lines: list[str], tasks: Sequence[Task], path: Path) -> list[str] | None:
    """Return each task's label by its image's name, or None if no line names an image."""
    task_keys = [_list_name_keys(task.name) for task in tasks]
    key_counts = Counter(key for keys in task_keys for key in set(keys))
    labels_by_key = defaultdict(set)
    for name, label in _iterate_pairs(lines, set(key_counts), path):
        if key := next((key for key in _list_name_keys(name) if key in key_counts), ""):
            labels_by_key[key].add(label)
    if not labels_by_key:
        return None
    labels: list[str] = []
    for task, keys in zip(tasks, task_keys, strict=True):
        key = next((key for key in keys if key in labels_by_key), "")
        if not key:
            raise InputError(f"labels {path} has no line for {task.name}")
        if len(labels_by_key[key]) > 1:
            raise InputError(f"labels {path} has several labels for {task.name}")
        if key != keys[0] and key_counts[key] > 1:
            raise InputError(f"labels {path}: {key} matches several images; give their full names")
        labels.extend(labels_by_key[key])
    return labels


def assign_labels(tasks: Sequence[Task], path: Path) -> list[Task]:
    """Label `tasks` from lines of `name label`, or of labels alone in the tasks' order."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    try:
        labels = _read_named_labels(lines, tasks, path)
    except csv.Error as error:
        raise InputError(f"labels {path} cannot be read: {error}") from error
    if labels is None:
        if len(lines) != len(tasks):
            raise InputError(
                f"labels {path} has {len(lines):,} lines for {len(tasks):,} images, "
                f"and no line starts with an image's name, such as {tasks[0].name}"
            )
        labels = _convert_devkit_labels(lines, path)
    return [replace(task, label=label) for task, label in zip(tasks, labels, strict=True)]

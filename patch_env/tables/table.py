"""The margins of every grid action on many tasks, and the regret that they define."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np

from patch_env.errors import InputError, require_choice
from patch_env.inputs.files import PathLike
from patch_env.spaces.grid import CELL_COUNT
from patch_env.tables.storage import MARGINS_FILE, METADATA_FILE, StoredTable, read_table

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"

BUILD_DIRECTORY = "partial"
"""Within a table's directory, it holds the finished images of an unfinished build."""


@dataclass(frozen=True)
class Table:
    """The tasks of one or more victims. A task is one image for one victim.

    Attributes:
        margins: float32 [tasks, cells].
        images, image_hashes, labels, victim_indices: [tasks]; the last indexes `victims`.
        architectures: by victim, the fingerprint that shows if an agent was trained on it.
    """

    margins: np.ndarray
    images: np.ndarray
    image_hashes: np.ndarray
    labels: np.ndarray
    victim_indices: np.ndarray
    architectures: dict[str, str | None]

    def __len__(self) -> int:
        return len(self.margins)

    @property
    def victims(self) -> list[str]:
        return list(self.architectures)

    def select_tasks(self, indices: np.ndarray | Sequence[int]) -> Self:
        return type(self)(
            self.margins[indices],
            self.images[indices],
            self.image_hashes[indices],
            self.labels[indices],
            self.victim_indices[indices],
            self.architectures,
        )

    def compute_sha256(self) -> str:
        """Return the hash of the margins, which is equal for two tables that score alike."""
        return hashlib.sha256(self.margins.astype("<f4").tobytes()).hexdigest()

    def compute_regrets(self, task_indices: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return the regret [episodes, queries] after each of the queried `margins`.

        It is (the task's largest margin - the best so far) / (its largest - its smallest), or 0
        for a task whose margins are all equal.
        """
        task_margins = self.margins[task_indices]
        largest = task_margins.max(1, keepdims=True)
        span = largest - task_margins.min(1, keepdims=True)
        return (largest - np.maximum.accumulate(margins, 1)) / np.where(span > 0, span, 1)


def _find_table_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a table, or else the tables in it, by name."""
    if not directory.is_dir():
        raise InputError(f"table {directory} is not a directory")
    candidates = [directory]
    if not (directory / METADATA_FILE).exists():
        candidates += sorted(filter(Path.is_dir, directory.iterdir()))
    for path in candidates:
        if (path / BUILD_DIRECTORY).is_dir() and not (path / METADATA_FILE).exists():
            raise InputError(f"table {path} is unfinished: run its `table build` again to resume")
    # A directory with either file is a table, so that a damaged one is reported, not left out.
    directories = [
        path
        for path in candidates
        if (path / METADATA_FILE).exists() or (path / MARGINS_FILE).exists()
    ]
    if not directories:
        raise InputError(f"table {directory} has no {METADATA_FILE}; `table build` writes one")
    return directories


def _read_tables_by_victim(directories: Sequence[Path]) -> dict[str, StoredTable]:
    """Return the tables by victim. Where two have one victim, the directory's name follows it."""
    tables = [read_table(directory) for directory in directories]
    victims = [table.metadata.origin.victim for table in tables]
    return {
        victim if victims.count(victim) == 1 else f"{victim} ({directory.name})": table
        for victim, directory, table in zip(victims, directories, tables, strict=True)
    }


def shorten_victim_name(name: str) -> str:
    """Return `name` without timm's prefix and tag: "resnet18" for "timm:resnet18.a1_in1k"."""
    architecture, _, _ = name.removeprefix("timm:").partition(".")
    return architecture


def _find_victim(name: object, victims: Sequence[str]) -> str:
    """Return the element of `victims` that `name` is, in full or shortened."""
    matches = [victim for victim in victims if shorten_victim_name(victim) == name]
    if name not in victims and len(matches) == 1:
        return matches[0]
    require_choice("victim", name, victims)
    return str(name)


def load_table(
    split: str | None = None,
    table: PathLike | None = None,
    victim: object = None,
) -> Table:
    """Return a shipped `split`, by default "train", or the tables in the directory `table`.

    Args:
        victim: one or more of its victims, in the order in which to list their tasks.
    """
    if table is None:
        require_choice("split", "train" if split is None else split, SPLITS)
        directory = SHIPPED_DIRECTORY / (split or "train")
    elif split is None:
        directory = Path(table).expanduser()
    else:
        raise InputError(f"give either split or table, not both; got {split!r} and {str(table)!r}")
    tables = _read_tables_by_victim(_find_table_directories(directory))
    if victim is not None:
        names = victim if isinstance(victim, list | tuple) and victim else [victim]
        tables = {name: tables[name] for name in (_find_victim(n, list(tables)) for n in names)}
    images = [image for stored in tables.values() for image in stored.metadata.images]
    task_counts = [len(stored.margins) for stored in tables.values()]
    margins = np.concatenate([stored.margins for stored in tables.values()], dtype=np.float32)
    return Table(
        margins=margins.reshape(-1, CELL_COUNT),
        images=np.array([image.name for image in images], object),
        image_hashes=np.array([image.sha256 for image in images]),
        labels=np.array([image.label for image in images]),
        victim_indices=np.arange(len(tables)).repeat(task_counts),
        architectures={
            name: stored.metadata.origin.victim_identity.get("architecture")
            for name, stored in tables.items()
        },
    )

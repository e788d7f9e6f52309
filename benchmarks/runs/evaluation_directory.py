"""An evaluation's directory: `evaluation.json`, and a subdirectory for each defended victim."""

from pathlib import Path

from patch_env.benchmarks.runs.accuracy import CSV_FILE, AccuracyTable
from patch_env.benchmarks.runs.baselines import BASELINES_FILE
from patch_env.benchmarks.runs.evaluation_migration import migrate_csv_table
from patch_env.benchmarks.runs.sweeps import format_directory_name
from patch_env.inputs.files import read_config, write_config

_TABLE_FILE = "evaluation.json"
_FORMAT = 1


def get_victim_directory(directory: Path, victim_name: str, checkpoint: str | None = None) -> Path:
    """Return the subdirectory that holds a victim's baselines and stages."""
    values = {"victim": victim_name}
    if checkpoint is not None:
        values["checkpoint"] = checkpoint
    return directory / format_directory_name(values)


def find_evaluations(directory: Path) -> list[Path]:
    """Return the evaluations in and below `directory`, which may have no stage."""
    victim_directories = (path.resolve().parent for path in directory.rglob(BASELINES_FILE))
    candidates = sorted({victim_directory.parent for victim_directory in victim_directories})
    return [
        path
        for path in candidates
        if path.is_relative_to(directory.resolve())
        and any((path / name).exists() for name in (_TABLE_FILE, CSV_FILE))
    ]


def read_accuracy_table(directory: Path) -> AccuracyTable:
    """Return the table in `directory`. It has no rows until an `evaluate` command has finished."""
    if (directory / _TABLE_FILE).exists():
        return read_config(directory / _TABLE_FILE, AccuracyTable, _FORMAT)
    if (directory / CSV_FILE).exists():
        return migrate_csv_table(directory)
    return AccuracyTable()


def write_accuracy_table(directory: Path, table: AccuracyTable) -> None:
    write_config(directory / _TABLE_FILE, _FORMAT, table)

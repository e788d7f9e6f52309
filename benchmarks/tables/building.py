"""Compute a victim's margin for every grid action on every correctly classified image."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patch_env.agents.description import describe_victim
from patch_env.envs.grid import GridPresetArguments
from patch_env.errors import InputError
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.identity.hashes import hash_image, hash_tasks
from patch_env.identity.probe import create_probe
from patch_env.inputs.files import lock_directory, open_atomic, read_config, write_config
from patch_env.inputs.tasks import Task
from patch_env.oracle.oracle import Oracle
from patch_env.progress import create_progress_bar
from patch_env.spaces.grid import (
    CELL_COUNT,
    GRID_SHAPE,
    TextureGridSpace,
    hash_grid_pool,
    to_actions,
)
from patch_env.tables.storage import (
    FORMAT_VERSION,
    METADATA_FILE,
    StoredTable,
    TableImage,
    TableOrigin,
    read_table,
    write_table,
)
from patch_env.tables.table import BUILD_DIRECTORY
from patch_env.victims.victim import Victim

_ORIGIN_FILE = "origin.json"
_BATCH_COUNT = 10
"""An image's actions are scored in this many batches."""


def describe_origin(victim: Victim, tasks: Sequence[Task]) -> TableOrigin:
    return TableOrigin(
        victim=victim.name,
        victim_identity=describe_victim(victim).to_json_dict(),
        probe=create_probe(victim, (task.image for task in tasks)),
        pool_sha256=hash_grid_pool(),
        tasks_sha256=hash_tasks(tasks),
    )


def describe_image(task: Task, label: int) -> TableImage:
    return TableImage(name=task.name, label=label, sha256=hash_image(task.image))


def _require_same_origin(
    directory: Path,
    stored: TableOrigin,
    requested: TableOrigin,
    victim: Victim,
    tasks: Sequence[Task],
) -> None:
    """Probes are compared within rounding, by running the victim, and not as text."""
    check = VictimCheck(victim, stored.probe, (task.image for task in tasks))
    require_same_experiment(
        directory, stored.replace(probe=None), requested.replace(probe=None), check
    )


def _compute_margins(oracle: Oracle, space: TextureGridSpace, index: int) -> np.ndarray:
    """Return float32 `GRID_SHAPE` for one task."""
    margins = []
    for actions in np.split(to_actions(np.arange(CELL_COUNT)), _BATCH_COUNT):
        task_indices = np.full(len(actions), index)
        patches = space.decode(actions[:, None], oracle.task_set.goals[task_indices])
        margins.append(oracle.query(task_indices, patches).margin)
    return np.concatenate(margins).astype(np.float32).reshape(GRID_SHAPE)


def _create_oracle(victim: Victim, tasks: Sequence[Task]) -> Oracle:
    oracle = GridPresetArguments().create_oracle(victim, tasks)
    if oracle.scorer.is_random:
        raise InputError(f"victim {victim.name} is random, so no table can hold its margins")
    if oracle.scorer.feedback != "scores":
        raise InputError(
            f"victim {victim.name} gives {oracle.scorer.feedback} feedback; a table needs scores"
        )
    oracle.task_set.validate()
    return oracle


def _compute_rows(oracle: Oracle, build_directory: Path, progress: bool) -> dict[int, np.ndarray]:
    """Return the margins of each correctly classified task. Each is stored once it is finished."""
    task_set = oracle.task_set
    space = TextureGridSpace(task_set)
    rows = {}
    for index in create_progress_bar(shown=progress, iterable=range(len(task_set)), unit="image"):
        if task_set.find_skip_reason(index):
            continue
        path = build_directory / f"{index}.npy"
        if not path.exists():
            margins = _compute_margins(oracle, space, index)
            if not np.isfinite(margins).all():
                raise InputError(f"the victim gave an infinite margin on task {index}")
            with open_atomic(path) as file:
                np.save(file, margins)
        rows[index] = np.load(path)
    return rows


def build_table(
    victim: Victim, tasks: Sequence[Task], directory: Path, progress: bool = True
) -> StoredTable:
    """Write the table of `victim` on `tasks` into `directory`, or resume that, and return it."""
    oracle = _create_oracle(victim, tasks)
    origin = describe_origin(victim, tasks)
    build_directory = directory / BUILD_DIRECTORY
    origin_path = build_directory / _ORIGIN_FILE
    with lock_directory(directory):
        if (directory / METADATA_FILE).exists():
            table = read_table(directory)
            _require_same_origin(directory, table.metadata.origin, origin, victim, tasks)
            return table
        if origin_path.exists():
            stored = read_config(origin_path, TableOrigin, FORMAT_VERSION)
            _require_same_origin(directory, stored, origin, victim, tasks)
        elif build_directory.exists() and any(build_directory.iterdir()):
            raise InputError(f"{build_directory} is not from a table build. Pass a new --out")
        else:
            write_config(origin_path, FORMAT_VERSION, origin)
        rows = _compute_rows(oracle, build_directory, progress)
        if rows:
            entries = [describe_image(tasks[i], oracle.task_set.get_goal(i).label) for i in rows]
            write_table(directory, origin, entries, np.stack(list(rows.values())))
        shutil.rmtree(build_directory)
    if not rows:
        raise InputError(f"victim {victim.name} misclassifies all {len(tasks)} tasks; check labels")
    return read_table(directory)

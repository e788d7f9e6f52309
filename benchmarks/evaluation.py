"""`evaluate_robustness`: robust accuracy against patch area, as typed rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from patch_env.agents.settings import VICTIM_SETTINGS, AttackSettings
from patch_env.benchmarks.benchmark import TASK_IMAGE_DIRECTORY
from patch_env.benchmarks.report.robustness import write_accuracy_files
from patch_env.benchmarks.runs.accuracy import DEFAULT_AREAS, AccuracyRow
from patch_env.benchmarks.runs.evaluated_victims import combine_settings
from patch_env.benchmarks.runs.robustness import evaluate_victims
from patch_env.benchmarks.runs.runner import open_executor
from patch_env.benchmarks.runs.stage_plan import DEFAULT_BUDGET
from patch_env.benchmarks.runs.task_files import store_task_images
from patch_env.benchmarks.runs.task_selection import read_labelled_tasks, slice_tasks
from patch_env.defences.catalogue import DefenceLike
from patch_env.errors import InputError, require_choice
from patch_env.inputs.class_files import ClassMapLike
from patch_env.inputs.files import PathLike
from patch_env.inputs.tasks import TasksLike
from patch_env.objective import Feedback
from patch_env.spaces.shipped import DictionaryLike
from patch_env.torch_state import DeviceLike
from patch_env.victims.lookup import VictimLike


def _to_list(argument: str, value: object) -> list[Any]:
    """A list, a tuple or an array holds several values. Text and `nn.Sequential` are one."""
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if not values:
        raise InputError(f"{argument} must not be empty")
    return values


def evaluate_robustness(
    victim: VictimLike | Sequence[VictimLike],
    tasks: TasksLike,
    areas: float | Sequence[float] = DEFAULT_AREAS,
    *,
    out: PathLike | None = None,
    defence: DefenceLike | Sequence[DefenceLike] = None,
    checkpoint: PathLike | Sequence[PathLike | None] | None = None,
    targeted: bool = False,
    budget: int = DEFAULT_BUDGET,
    feedback: Feedback = "scores",
    seed: int = 0,
    dictionary: DictionaryLike = None,
    class_map: ClassMapLike | None = None,
    precision: str | None = None,
    device: DeviceLike = None,
    labels: PathLike | None = None,
    skip: int = 0,
    limit: int | None = None,
    together: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **victim_arguments: Any,
) -> list[AccuracyRow]:
    """Measure robust accuracy, as `patchattack evaluate` does.

    `victim`, `checkpoint` and `defence` each take one value or a list, whose combinations are
    evaluated. The arguments from `feedback` to `device` are `attack`'s.

    Args:
        tasks: a CSV file, an image directory, "imagenette:val", or a dataset.
        areas: of one square patch, in percent of the image.
        out: the directory for the table, the page and the runs, from which a later call resumes.
            Without it nothing is kept, and the rows have no `examples`.
        defence: None is the undefended model. A nested list stacks defences, as "a+b" does.
        checkpoint: a file of weights. None is the victim's own.
        targeted: count only a patch that reaches the task's target, which is drawn if it has none.
        budget: the unit of every attack's queries for one image and area.
        labels: a label file for a flat directory.
        skip, limit: evaluate at most `limit` tasks after the first `skip`.
        together, workers, scheduler: as for `run_benchmark`.
        victim_arguments: `classes`, `size`, `mean` and the other arguments of `Victim` that
            `attack` takes.

    Returns:
        A row for each victim, checkpoint, defence and area, in that order, with areas ascending.
    """
    for name in victim_arguments:
        require_choice("an argument of the victim", name, VICTIM_SETTINGS)
    area_list = _to_list("areas", areas)
    if not all(isinstance(area, Real) for area in area_list):
        raise InputError(f"areas must be numbers, in percent of the image; got {areas!r}")
    shared_settings = AttackSettings(
        targeted=targeted,
        budget=budget,
        feedback=feedback,
        seed=seed,
        dictionary=dictionary,
        class_map=class_map,
        precision=precision,
        device=device,
        **victim_arguments,
    )
    victim_settings = combine_settings(
        shared_settings,
        _to_list("victim", victim),
        _to_list("checkpoint", checkpoint),
        _to_list("defence", defence),
    )
    selected_tasks = slice_tasks(read_labelled_tasks(tasks, labels), skip, limit)
    with ExitStack() as stack:
        executor = stack.enter_context(open_executor(together, workers, scheduler))
        directory = Path(stack.enter_context(TemporaryDirectory()) if out is None else out)
        directory = directory.expanduser()
        file_tasks = store_task_images(selected_tasks, directory / TASK_IMAGE_DIRECTORY)
        rows = evaluate_victims(list(victim_settings), file_tasks, area_list, directory, executor)
    if out is None:
        return [row.replace(examples=()) for row in rows.requested_rows]
    write_accuracy_files(rows.all_rows, directory)
    return rows.requested_rows

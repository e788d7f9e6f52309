"""`run_benchmark`: attack a task list with one experiment, or with each run of a sweep."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from patch_env.agents.catalogue import AgentLike
from patch_env.agents.experiment import create_experiment
from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.report.published import list_setting_cautions
from patch_env.benchmarks.report.statistics import (
    Metrics,
    compute_metrics,
    drop_duplicates,
    select_attempted,
)
from patch_env.benchmarks.report.summary import format_summary
from patch_env.benchmarks.runs.directory import read_defaults
from patch_env.benchmarks.runs.records import Record
from patch_env.benchmarks.runs.run_settings import RunSettings, read_run_settings
from patch_env.benchmarks.runs.runner import open_executor, run_tasks
from patch_env.benchmarks.runs.samples import draw_sample, save_sample
from patch_env.benchmarks.runs.sweeps import Sweep, read_sweep
from patch_env.benchmarks.runs.task_files import store_task_images
from patch_env.benchmarks.runs.task_selection import read_labelled_tasks, slice_tasks
from patch_env.defences.catalogue import DefenceLike
from patch_env.inputs.class_files import ClassMapLike
from patch_env.inputs.classes import ClassLike
from patch_env.inputs.files import Json, PathLike
from patch_env.inputs.tasks import Task, TasksLike
from patch_env.spaces.shipped import DictionaryLike
from patch_env.torch_state import DeviceLike
from patch_env.victims.lookup import VictimLike
from patch_env.victims.victim import Victim

TASK_IMAGE_DIRECTORY = "task-images"
"""Where in the output directory the images of in-memory tasks are written."""


@dataclass(frozen=True)
class BenchmarkRun:
    """The results of one experiment on the requested tasks.

    Attributes:
        name: of its subdirectory in a sweep, and otherwise empty.
        directory: holds `run.json`, `results.jsonl`, and the images that the records name.
        settings: as resolved, and stored in `run.json`.
        records: one for each task, in the tasks' order.
    """

    name: str
    directory: Path
    settings: RunSettings = field(repr=False)
    records: list[Record] = field(repr=False)

    @property
    def metrics(self) -> Metrics:
        """Success, queries and area over the attacked images. An error counts as a failure."""
        return compute_metrics(select_attempted(drop_duplicates(self.records)))

    @property
    def errors(self) -> list[Record]:
        """The records of the tasks that raised an exception."""
        return [record for record in self.records if record.is_error]

    @property
    def summary(self) -> str:
        """The line that `bench` prints: the metrics, and any caution about them."""
        line = "; ".join([format_summary(self.records), *list_setting_cautions(self.settings)])
        return f"{self.name}: {line}" if self.name else line


def run_benchmark(
    tasks: TasksLike,
    out: PathLike,
    *,
    victim: VictimLike | None = None,
    defence: DefenceLike = None,
    feedback: str | None = None,
    standard: str | None = None,
    targeted: bool | None = None,
    target: ClassLike | None = None,
    attack_wrong: bool | None = None,
    preset: str | None = None,
    agent: AgentLike = None,
    budget: int | None = None,
    stall_queries: int | None = None,
    seed: int | None = None,
    dictionary: DictionaryLike = None,
    texture_class: ClassLike | None = None,
    pool_seed: int | None = None,
    class_map: ClassMapLike | None = None,
    precision: str | None = None,
    device: DeviceLike = None,
    labels: PathLike | None = None,
    sample: int | None = None,
    sample_seed: int = 0,
    skip: int = 0,
    limit: int | None = None,
    sweep: PathLike | None = None,
    together: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    on_run_end: Callable[[BenchmarkRun], object] | None = None,
    **victim_arguments: Any,
) -> list[BenchmarkRun]:
    """Attack `tasks` into the directory `out`, or resume there, as `patchattack bench` does.

    The arguments from `victim` to `device` are `attack`'s. None takes the value of `sweep` or
    `standard`, or else the default. A task's exception becomes a record of status "error".

    Args:
        tasks: a CSV file, an image directory, "imagenette:val", or a dataset.
        target: the target class of every task. It implies `targeted`.
        labels: a label file for a flat directory.
        sample, sample_seed: draw this many tasks and their targets, and save the list in `out`.
        skip, limit: attack at most `limit` tasks after the first `skip`, of the sample if any.
        sweep: a TOML file of runs, or one of the paper's tables, "table1" to "table8".
        together, workers, scheduler: at most one of: the attacks that share each batch; a number
            of processes; the address of a Dask scheduler.
        on_run_end: called with each run's results before the next run starts.
        victim_arguments: `checkpoint`, `classes`, `size`, `mean` and the other arguments of
            `Victim` that `attack` takes.

    Returns:
        One run or, with `sweep`, one for each of its combinations.
    """
    settings: Json = {
        "victim": victim,
        "defence": defence,
        "feedback": feedback,
        "standard": standard,
        "targeted": targeted if target is None else True,
        "attack_wrong": attack_wrong,
        "preset": preset,
        "agent": agent,
        "budget": budget,
        "stall_queries": stall_queries,
        "seed": seed,
        "dictionary": dictionary,
        "texture_class": texture_class,
        "pool_seed": pool_seed,
        "class_map": class_map,
        "precision": precision,
        "device": device,
    }
    plan = _create_sweep(sweep, settings | victim_arguments)
    selection = _TaskSelection(
        tasks=read_labelled_tasks(tasks, labels),
        sample_size=plan.sample if sample is None else sample,
        sample_seed=sample_seed,
        skip=skip,
        limit=limit,
        target=target,
    )
    output_directory = Path(out).expanduser()
    selected_tasks = None
    runs = []
    with open_executor(together, workers, scheduler) as executor:
        for name, run_settings in plan.runs.items():
            directory = output_directory / name
            agent_name = None if run_settings.agent is None else str(run_settings.agent)
            experiment = create_experiment(run_settings, read_defaults(directory, agent_name))
            selected_tasks = selected_tasks or selection.apply(experiment.victim, output_directory)
            records = run_tasks(experiment, selected_tasks, directory, executor)
            runs.append(BenchmarkRun(name, directory, read_run_settings(directory), records))
            if on_run_end:
                on_run_end(runs[-1])
    return runs


def _create_sweep(source: PathLike | None, settings: Json) -> Sweep:
    """Return the runs of the sweep `source` or, without one, a single run with an empty name."""
    explicit_settings = {name: value for name, value in settings.items() if value is not None}
    if source is None:
        return Sweep(runs={"": AttackSettings(**explicit_settings)})
    return read_sweep(os.fspath(source), explicit_settings)


@dataclass(frozen=True)
class _TaskSelection:
    """The arguments that choose among `tasks`. Samples and targets need the victim's classes."""

    tasks: Sequence[Task]
    sample_size: int | None
    sample_seed: int
    skip: int
    limit: int | None
    target: ClassLike | None

    def apply(self, victim: Victim, output_directory: Path) -> list[Task]:
        """Return the tasks to attack, each with a file as its image, and save their sample."""
        image_directory = output_directory / TASK_IMAGE_DIRECTORY
        tasks = self.tasks
        if self.sample_size is not None:
            classes = victim.resolve_classes(task.image for task in tasks)
            sample = draw_sample(tasks, self.sample_size, self.sample_seed, classes)
            tasks = store_task_images(sample, image_directory)
            save_sample(tasks, output_directory, classes)
        tasks = store_task_images(slice_tasks(tasks, self.skip, self.limit), image_directory)
        if self.target is None:
            return tasks
        classes = victim.resolve_classes(task.image for task in tasks)
        target = classes.get_index(self.target, "target")
        return [replace(task, target=target) for task in tasks]

"""Attack a list of tasks into a run's directory, and skip those that it already holds."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from patch_env.agents.attack import attack_tasks
from patch_env.agents.concurrency import MAX_CONCURRENCY, plan_batches
from patch_env.agents.experiment import Experiment
from patch_env.benchmarks.runs.jobs import Job, JobOutput, create_jobs
from patch_env.benchmarks.runs.records import Record, append_record, drop_retried_errors
from patch_env.benchmarks.runs.resuming import open_run_directory
from patch_env.benchmarks.runs.run_settings import RunSettings
from patch_env.errors import InputError, require_count
from patch_env.inputs.tasks import Task
from patch_env.progress import create_progress_bar

Executor = Callable[[Experiment, list[Job], Path], Generator[JobOutput]]
"""Runs jobs for a run's directory, and yields each output as it is finished."""


def execute_in_process(
    experiment: Experiment,
    jobs: list[Job],
    directory: Path,
    concurrency: int | None = None,
    raise_errors: bool = False,
) -> Generator[JobOutput]:
    """An `Executor` in which `concurrency` attacks share each batch.

    Args:
        concurrency: by default as `plan_batches` chooses.
        raise_errors: raise a task's exception. By default it becomes a record of status "error".
    """
    tasks = [job.task for job in jobs]
    plan = plan_batches(experiment, tasks, concurrency)
    log_directories = [directory / "tensorboard" / job.key for job in jobs]
    with closing(attack_tasks(experiment, tasks, plan, log_directories, progress=True)) as outcomes:
        for job_index, outcome in outcomes:
            if raise_errors and isinstance(outcome, Exception):
                raise outcome
            yield jobs[job_index].create_output(outcome)


@contextmanager
def open_executor(
    together: int | None = None, workers: int | None = None, scheduler: str | None = None
) -> Iterator[Executor]:
    """Yield the executor for the options `--together`, `--workers` and `--scheduler`."""
    if sum(option is not None for option in (together, workers, scheduler)) > 1:
        raise InputError("pass at most one of together, workers and scheduler")
    if workers is None and scheduler is None:
        if together is not None:
            require_count("together", together, MAX_CONCURRENCY)
        yield partial(execute_in_process, concurrency=together)
        return
    from patch_env.benchmarks.runs import cluster  # Dask is an optional dependency.

    worker_count = None if scheduler else require_count("workers", workers, MAX_CONCURRENCY)
    with cluster.open_client(worker_count, scheduler) as client:
        yield partial(cluster.execute_on_workers, client)


def _require_unchanged_tasks(directory: Path, records: dict[str, Record], jobs: list[Job]) -> None:
    """An edited task has a new key, so it would be counted twice."""
    keys = {job.key for job in jobs}
    pending_names = {job.task.name for job in jobs if job.key not in records}
    for key, record in records.items():
        if key not in keys and record.image in pending_names:
            raise InputError(
                f"cannot resume {directory}: it has a result for {record.image} with other "
                "content, label or target. Pass a new --out directory"
            )


def run_jobs(
    experiment: Experiment,
    jobs: list[Job],
    directory: Path,
    executor: Executor,
    title: str = "",
    allow_changed_tasks: bool = False,
) -> list[Record]:
    """Return each job's record, after running the jobs that `directory` has no result for.

    Args:
        title: of the progress bar.
        allow_changed_tasks: add a record for an image whose content, label or target has changed.
    """
    tasks = {job.key: job.task for job in jobs}
    images = (task.image for task in tasks.values())
    settings = RunSettings.from_experiment(experiment)
    with open_run_directory(directory, settings, experiment.victim, images, tasks):
        stored_records = drop_retried_errors(directory, {task.name for task in tasks.values()})
        records = {record.task: record for record in stored_records}
        if not allow_changed_tasks:
            _require_unchanged_tasks(directory, records, jobs)
        pending_jobs = [job for job in jobs if job.key not in records]
        with closing(executor(experiment, pending_jobs, directory)) as outputs:
            for output in create_progress_bar(
                iterable=outputs,
                total=len(pending_jobs),
                unit="task",
                desc=title,
                shown=len(jobs) > 1,
            ):
                append_record(directory, output.record, output.files)
                records[output.record.task] = output.record
    return [records[job.key] for job in jobs]


def run_tasks(
    experiment: Experiment,
    tasks: Sequence[Task],
    directory: Path,
    executor: Executor = execute_in_process,
) -> list[Record]:
    """`run_jobs` for `tasks`, whose images must be files."""
    jobs = create_jobs(tasks, experiment.settings.targeted)
    return run_jobs(experiment, jobs, directory, executor)

"""Reading a task list, and selecting the part of it that a command attacks."""

from collections.abc import Sequence
from pathlib import Path

from patch_env.errors import require_count
from patch_env.inputs.files import PathLike
from patch_env.inputs.label_files import assign_labels
from patch_env.inputs.tasks import Task, TasksLike, read_tasks


def read_labelled_tasks(source: TasksLike, labels: PathLike | None) -> Sequence[Task]:
    """Return the tasks of `source`, with the labels of the file `labels` if there is one."""
    tasks = read_tasks(source)
    return tasks if labels is None else assign_labels(tasks, Path(labels).expanduser())


def slice_tasks(tasks: Sequence[Task], skip: int, limit: int | None) -> list[Task]:
    """Return at most `limit` tasks after the first `skip`. A dataset's other items are not read."""
    start = require_count("skip", skip, len(tasks) - 1, 0)
    stop = None if limit is None else start + require_count("limit", limit)
    return [tasks[index] for index in range(len(tasks))[start:stop]]

"""The options that several commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patch_env.agents.settings import VICTIM_SETTINGS, AttackSettings, get_value_type

if TYPE_CHECKING:
    from patch_env.inputs.tasks import Task


def add_setting_options(parser: ArgumentParser, names: Collection[str]) -> None:
    """Add an option for each of these fields of `AttackSettings`.

    Each defaults to None, so that only explicit options override a sweep or a standard.
    """
    victim_group = parser.add_argument_group("a victim of your own")
    for name in names:
        value_type = get_value_type(name)
        keywords: dict[str, Any] = {"type": value_type}
        if value_type is bool:
            keywords = {"action": "store_true"}
        elif value_type is list:
            keywords = {"nargs": "+"}
        description = AttackSettings.model_fields[name].description or ""
        container = victim_group if name in VICTIM_SETTINGS else parser
        container.add_argument(
            f"--{name.replace('_', '-')}",
            default=None,
            help=description.replace("%", "%%"),
            **keywords,
        )


def add_attack_options(parser: ArgumentParser, exclude: Collection[str] = ()) -> None:
    """Add an option for every field of `AttackSettings` but those in `exclude`."""
    names = [name for name in AttackSettings.model_fields if name not in exclude]
    add_setting_options(parser, names)


def get_explicit_settings(options: Namespace) -> dict[str, Any]:
    """Return the fields of `AttackSettings` that were passed on the command line."""
    settings = {
        name: value
        for name, value in vars(options).items()
        if name in AttackSettings.model_fields and value is not None
    }
    if getattr(options, "target", None) is not None:
        settings["targeted"] = True
    return settings


def add_task_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", required=True, help="a CSV (image,label,target), a directory or imagenette:val")
    add("--labels", type=Path, help="a label file for a flat directory")
    add("--limit", type=int, metavar="FIRST_N", help="only the first tasks")
    add("--skip", type=int, default=0, metavar="N", help="start after N tasks")


def load_tasks(options: Namespace) -> list[Task]:
    """Read the tasks of `add_task_options`."""
    from patch_env.benchmarks.runs.task_selection import read_labelled_tasks, slice_tasks

    tasks = read_labelled_tasks(options.tasks, options.labels)
    return slice_tasks(tasks, options.skip, options.limit)


def add_executor_options(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--together", type=int, metavar="N", help="N attacks share each batch; default: automatic")
    add("--workers", type=int, metavar="N", help="N processes on this machine, on Dask")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler")

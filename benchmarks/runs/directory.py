"""Stored runs: directories of `run.json`, `results.jsonl` and images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePath

from patch_env.agents.description import ExperimentDefaults
from patch_env.benchmarks.runs.records import Record, read_records
from patch_env.benchmarks.runs.run_settings import SETTINGS_FILE, RunSettings, read_run_settings
from patch_env.defences.catalogue import FILTERS
from patch_env.errors import InputError
from patch_env.identity.probe import is_same_probe
from patch_env.inputs.files import parse_settings
from patch_env.victims.zoo import is_published

_PATCHCLEANSER_NAME = re.compile(r"patchcleanser,area=[\d.]+")

# The fields in which two runs may differ and still be pooled. The last two are in format 3 only.
_UNPOOLED_FIELDS = {"seed", "pool_seed", "defaults", "versions", "probe"}
_UNPOOLED_FIELDS |= {"class_count", "class_names"}


@dataclass(frozen=True)
class Run:
    """The content of one directory or, after `merge_seed_runs`, of those in `seed_runs`."""

    directory: Path
    name: str
    settings: RunSettings
    records: list[Record]
    seed_runs: tuple[Run, ...] = ()

    @classmethod
    def read(cls, directory: Path, name: str) -> Run:
        return cls(directory, name, read_run_settings(directory), read_records(directory))

    @cached_property
    def attacked_records(self) -> list[Record]:
        return [record for record in self.records if record.is_attacked]

    def find_published_victim(self, allowed: str | None = None) -> tuple[str, list[str]] | None:
        """Return the victim's name and defences, if those suffice to load it again.

        `run.json` is untrusted, so the only user code that it may name is the victim `allowed`.
        """
        settings = self.settings
        has_builtin_defences = all(
            name in FILTERS or _PATCHCLEANSER_NAME.fullmatch(name) for name in settings.defences
        )
        if settings.victim_arguments or not has_builtin_defences:
            return None
        if settings.victim == allowed or is_published(settings.victim):
            return settings.victim, settings.defences
        return None

    def find_image(self, relative_path: str | None) -> Path | None:
        """Return the file that a record names, if it exists inside this run's directory."""
        return find_file_within(self.directory, relative_path)


def find_file_within(directory: Path, relative_path: str | None) -> Path | None:
    """Return the file at a stored, untrusted path, if it exists inside `directory`."""
    path = (directory / (relative_path or "")).resolve()
    return path if path.is_file() and path.is_relative_to(directory.resolve()) else None


def has_results(directory: Path) -> bool:
    """Whether `directory` holds a record other than an error, which fixes its settings."""
    return not all(record.is_error for record in read_records(directory))


def read_defaults(directory: Path, agent: str | None) -> ExperimentDefaults | None:
    """Return the defaults that the run in `directory` began with, unless `agent` is another one."""
    if not has_results(directory):
        return None
    settings = read_run_settings(directory)
    stored_name, _ = parse_settings(settings.agent)
    requested_name, _ = parse_settings(agent or stored_name)
    return settings.defaults if requested_name == stored_name else None


def find_runs(directories: Sequence[Path]) -> list[Run]:
    """Return the runs in and below `directories`, named by their paths from the common parent."""
    run_directories: dict[Path, None] = {}
    for directory in directories:
        settings_paths = sorted(directory.rglob(SETTINGS_FILE))
        if not settings_paths:
            raise InputError(
                f"{directory} holds no run: there is no {SETTINGS_FILE} in or below it"
            )
        run_directories |= dict.fromkeys(path.resolve().parent for path in settings_paths)
    levels = zip(*(path.parent.parts for path in run_directories), strict=False)
    # Unlike `os.path.commonpath`, this gives 0 for paths on two drives.
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [
        Run.read(path, PurePath(*path.parts[common_depth:]).as_posix()) for path in run_directories
    ]


def _can_pool(first: RunSettings, second: RunSettings) -> bool:
    first_values = first.model_dump(exclude=_UNPOOLED_FIELDS)
    second_values = second.model_dump(exclude=_UNPOOLED_FIELDS)
    return first_values == second_values and is_same_probe(first.probe, second.probe)


def _merge_runs(runs: Sequence[Run]) -> Run:
    first = runs[0]
    seed_runs = tuple(part for run in runs for part in run.seed_runs or [run])
    seeds = tuple(dict.fromkeys(run.settings.seed for run in seed_runs))
    return Run(
        directory=first.directory,
        name=first.name.removesuffix(" and others") + " and others",
        settings=first.settings.replace(pooled_seeds=seeds),
        records=[record for run in runs for record in run.records],
        seed_runs=seed_runs,
    )


def merge_seed_runs(runs: Sequence[Run]) -> list[Run]:
    """Merge each group of runs whose settings differ at most in the seed."""
    groups: list[list[Run]] = []
    for run in runs:
        group = next(
            (group for group in groups if _can_pool(group[0].settings, run.settings)), None
        )
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return [_merge_runs(group) if len(group) > 1 else group[0] for group in groups]

"""`evaluate`: accuracy against patch area, for each victim and defence."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs.accuracy import (
    ATTACK_VERSION,
    AccuracyRow,
    AccuracyTable,
    LabelSource,
)
from patch_env.benchmarks.runs.baselines import Baseline, compute_baselines
from patch_env.benchmarks.runs.cascade import MIN_LATE_SUCCESS_FRACTION, Cascade
from patch_env.benchmarks.runs.cascade_settings import open_cascade
from patch_env.benchmarks.runs.cascade_summary import (
    compute_query_curve,
    count_classes,
    count_queries,
    select_examples,
)
from patch_env.benchmarks.runs.evaluated_victims import EvaluatedVictim
from patch_env.benchmarks.runs.evaluation_directory import (
    read_accuracy_table,
    write_accuracy_table,
)
from patch_env.benchmarks.runs.evaluation_migration import find_stage_fault
from patch_env.benchmarks.runs.jobs import Job, create_jobs
from patch_env.benchmarks.runs.runner import Executor
from patch_env.benchmarks.runs.stage_plan import DEFAULT_BUDGET, plan_attacks
from patch_env.benchmarks.runs.stage_runner import StageRunner
from patch_env.errors import InputError, require_choice
from patch_env.inputs.classes import detect_off_by_one_labels
from patch_env.inputs.files import lock_directory
from patch_env.inputs.tasks import Task
from patch_env.objective import FEEDBACKS
from patch_env.spaces.space import compute_square_side
from patch_env.victims.victim import Victim


class EvaluationRows(NamedTuple):
    """The rows that one call asked for, and all that its directory has."""

    requested_rows: list[AccuracyRow]
    all_rows: Sequence[AccuracyRow]


def _get_label_source(jobs: Sequence[Job]) -> LabelSource:
    labelled_count = sum(job.task.label is not None for job in jobs)
    if labelled_count == len(jobs):
        return "given"
    return "given and undefended model" if labelled_count else "undefended model"


def _resolve_target(victim: Victim, job: Job, label: int) -> int | None:
    """Return the index of the task's own target, or None if each stage draws the same one."""
    if job.task.target is None:
        return None
    argument = f"the target of {job.task.name}"
    target = victim.classes.get_index(job.task.target, argument)
    if target == label:
        raise InputError(f"{argument} must differ from its label; both are {label}")
    return target


def _select_distinct_jobs(
    victim: Victim, jobs: Sequence[Job], baselines: Mapping[str, Baseline], targeted: bool
) -> list[Job]:
    """Keep the first job of each image content, label and target."""
    distinct_jobs: dict[tuple[str, int, int | None], Job] = {}
    for job in jobs:
        label = baselines[job.key].label
        target = _resolve_target(victim, job, label) if targeted else None
        distinct_jobs.setdefault((job.sha256, label, target), job)
    return list(distinct_jobs.values())


def _apply_baseline(job: Job, baseline: Baseline) -> Job:
    """Fix the label and the clean prediction, so that no stage draws them again. The key stays."""
    task = replace(job.task, label=baseline.label, clean_prediction=baseline.prediction)
    return replace(job, task=task)


def _create_row(
    evaluated: EvaluatedVictim,
    jobs: Sequence[Job],
    baselines: Mapping[str, Baseline],
    cascade: Cascade,
    area: float,
    has_certificate: bool,
) -> AccuracyRow:
    """Summarise `cascade`, which has just attacked at `area`."""
    settings = evaluated.settings
    classes = evaluated.victim.classes
    victim_name, defence_name = evaluated.row_names
    correct_keys = list(cascade.attempts)
    robust_keys = [key for key in correct_keys if not cascade.get_success(key)]
    successes = list(filter(None, map(cascade.get_success, correct_keys)))
    certified_count = sum(baselines[key].certified for key in correct_keys)
    is_exact = len(robust_keys) == (certified_count if has_certificate else 0)
    has_late_successes = cascade.late_success_count >= MIN_LATE_SUCCESS_FRACTION * len(jobs)
    key_lists = ([job.key for job in jobs], correct_keys, robust_keys)
    label_lists = ([baselines[key].label for key in keys] for keys in key_lists)
    new_successes = [success for success in successes if success.area == area]
    return AccuracyRow(
        victim=victim_name,
        defence=defence_name,
        area=area,
        task_count=len(jobs),
        image_count=len({job.sha256 for job in jobs}),
        correct_count=len(correct_keys),
        robust_count=len(robust_keys),
        certified_count=certified_count if has_certificate else None,
        success_counts=Counter(success.attack for success in successes),
        label_source=_get_label_source(jobs),
        budget=settings.budget or DEFAULT_BUDGET,
        feedback=settings.feedback or "scores",
        targeted=settings.targeted,
        attack_version=ATTACK_VERSION,
        is_still_falling=has_late_successes and not is_exact,
        has_gradient_masking=cascade.has_gradient_masking,
        query_curve=tuple(compute_query_curve(list(cascade.attempts.values()))),
        query_count=sum(map(count_queries, cascade.attempts.values())),
        class_counts=tuple(count_classes(classes, *label_lists)),
        examples=tuple(select_examples(classes, new_successes)),
    )


@dataclass(frozen=True)
class _Evaluation:
    """What all victims of one `evaluate` command share."""

    jobs: Sequence[Job]
    executor: Executor

    def measure_image_sizes(self, victim: Victim) -> dict[str, tuple[int, int]]:
        """Return each image's (height, width) at `victim`'s input, by job key."""
        if victim.framing:
            return {job.key: victim.size for job in self.jobs}
        sizes = {}
        for job in self.jobs:
            _, height, width = victim.prepare(job.task.image).shape
            sizes[job.key] = (height, width)
        return sizes

    def validate_areas(self, victim: Victim, areas: Sequence[float]) -> None:
        """Raise now for what would fail hours later, such as a patch that fits no image."""
        for size in set(self.measure_image_sizes(victim).values()):
            for area in areas:
                compute_square_side(area / 100, size, "an area, divided by 100,")
            if victim.defence is not None:
                victim.defence.validate_size(size)

    def evaluate_victim(
        self, evaluated: EvaluatedVictim, areas: Sequence[float]
    ) -> list[AccuracyRow]:
        """Return a row for each of `areas`, which are in ascending order."""
        victim = evaluated.victim
        baselines = self._compute_baselines(evaluated, self._predict_undefended(evaluated))
        labelled = [baselines[job.key] for job in self.jobs if job.task.label is not None]
        offsets = [baseline.label - baseline.prediction for baseline in labelled]
        if message := detect_off_by_one_labels(offsets):
            warnings.warn(f"for {victim.name}, {message}", stacklevel=2)

        if source := evaluated.get_transfer_source():
            self.evaluate_victim(source, areas)
        with lock_directory(evaluated.directory):
            return list(self._run_cascade(evaluated, source, baselines, areas))

    def _compute_baselines(
        self, evaluated: EvaluatedVictim, predicted_labels: Mapping[str, int]
    ) -> dict[str, Baseline]:
        directory = evaluated.directory
        with lock_directory(directory):
            if fault := find_stage_fault(directory):
                raise InputError(f"cannot resume {directory}: {fault}. Pass a new --out directory")
            return compute_baselines(evaluated.victim, self.jobs, directory, predicted_labels)

    def _predict_undefended(self, evaluated: EvaluatedVictim) -> dict[str, int]:
        """Return the undefended model's class for each image, by job key, if there is a defence.

        This also checks that all defences in the directory were evaluated on the same model.
        """
        if not evaluated.is_replaced_by_defence:
            if not evaluated.victim.defence_names:
                return {}
            undefended = evaluated.remove_defences()
        elif _get_label_source(self.jobs) == "given":
            return {}
        else:  # A checkpoint belongs to the model that took its place.
            changes = dict.fromkeys(("defence", "checkpoint", "checkpoint_key"))
            settings = evaluated.settings.replace(**changes)
            undefended = EvaluatedVictim.load(settings, evaluated.evaluation_directory)
        baselines = self._compute_baselines(undefended, {})
        return {key: baseline.prediction for key, baseline in baselines.items()}

    def _run_cascade(
        self,
        evaluated: EvaluatedVictim,
        source: EvaluatedVictim | None,
        baselines: Mapping[str, Baseline],
        areas: Sequence[float],
    ) -> Iterator[AccuracyRow]:
        victim = evaluated.victim
        settings = evaluated.settings
        pixels = victim.prepare(self.jobs[0].task.image)
        is_random = victim.probe(pixels).is_random
        jobs = _select_distinct_jobs(victim, self.jobs, baselines, settings.targeted)
        correct_jobs = [
            _apply_baseline(job, baselines[job.key])
            for job in jobs
            if baselines[job.key].is_correct
        ]
        outdated_stages = open_cascade(evaluated.directory, victim, settings)
        runner = StageRunner(
            victim=victim,
            settings=settings,
            directory=evaluated.directory,
            source_directory=source.directory if source else None,
            outdated_directories={stage.directory for stage in outdated_stages},
            image_sizes=self.measure_image_sizes(victim),
            executor=self.executor,
        )
        attacks = plan_attacks(victim, settings, pixels)
        cascade = Cascade(runner, attacks, outdated_stages, correct_jobs, baselines)
        max_certified_area = 0 if is_random else victim.certified_area or 0
        for area in areas:
            has_certificate = area <= max_certified_area
            cascade.attack_area(area, has_certificate)
            yield _create_row(evaluated, jobs, baselines, cascade, area, has_certificate)


def _require_same_tasks(
    directory: Path, table: AccuracyTable, jobs: Sequence[Job], targeted: bool
) -> None:
    if any(row.targeted != targeted for row in table.rows):
        raise InputError(
            f"cannot resume {directory}: stored targeted={not targeted}, requested "
            f"targeted={targeted}. Pass a new --out directory"
        )
    if missing_keys := set(table.job_keys) - {job.key for job in jobs}:
        raise InputError(
            f"cannot resume {directory}: {len(missing_keys)} of the tasks in its table are "
            "missing from --tasks, or have other content or labels. Pass a new --out directory"
        )


def _validate_victims(
    evaluation: _Evaluation,
    victim_settings: Sequence[AttackSettings],
    areas: Sequence[float],
    output_directory: Path,
) -> dict[tuple[str, str], AttackSettings]:
    """Return the distinct settings by their row names. Only one victim is in memory at a time."""
    distinct_settings: dict[tuple[str, str], AttackSettings] = {}
    for settings in victim_settings:
        require_choice("feedback", settings.feedback or "scores", FEEDBACKS)
        evaluated = EvaluatedVictim.load(settings, output_directory)
        evaluation.validate_areas(evaluated.victim, areas)
        first = distinct_settings.setdefault(evaluated.row_names, settings)
        if (first.victim, first.defence) != (settings.victim, settings.defence):
            victim_name, defence_name = evaluated.row_names
            raise InputError(
                f"two rows would have the victim {victim_name!r} and the defence {defence_name!r}. "
                "Pass Victim(model, name=...), and filters with distinct names"
            )
    return distinct_settings


def evaluate_victims(
    victim_settings: Sequence[AttackSettings],
    tasks: Sequence[Task],
    areas: Sequence[float],
    output_directory: Path,
    executor: Executor,
) -> EvaluationRows:
    """Evaluate each victim and defence, and add their rows to the table in `output_directory`.

    Args:
        victim_settings: they differ only in the victim, the checkpoint and the defence.
        areas: in percent of the image. A victim that the directory has rows for is evaluated at
            their areas too, since a success at one area also counts at every larger one.
    """
    for area in areas:
        if not 0 < area <= 100:
            raise InputError(f"areas must be percentages above 0 and up to 100; got {area:g}")
    # Directories and presets are named by these digits.
    areas = [float(f"{area:g}") for area in areas]
    targeted = victim_settings[0].targeted
    jobs = create_jobs(tasks, targeted)
    stored_table = read_accuracy_table(output_directory)
    _require_same_tasks(output_directory, stored_table, jobs, targeted)
    evaluation = _Evaluation(jobs, executor)
    distinct_settings = _validate_victims(evaluation, victim_settings, areas, output_directory)

    rows = []
    for row_names, settings in distinct_settings.items():
        all_areas = sorted(stored_table.get_areas(*row_names).union(areas))
        evaluated = EvaluatedVictim.load(settings, output_directory)
        rows += evaluation.evaluate_victim(evaluated, all_areas)
    if stored_table.discard_reason:
        message = (
            f"the stored rows in {output_directory} were dropped: {stored_table.discard_reason}"
        )
        warnings.warn(message, stacklevel=2)
    with lock_directory(output_directory):
        # Another process may have added other victims' rows in the meantime.
        is_discarded = stored_table.discard_reason is not None
        table = stored_table if is_discarded else read_accuracy_table(output_directory)
        table = table.merge_rows(rows, [job.key for job in jobs])
        write_accuracy_table(output_directory, table)
    return EvaluationRows([row for row in rows if row.area in areas], table.rows)

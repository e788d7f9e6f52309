"""`replay`: try a run's successful patches on another victim, to measure how they transfer."""

import time
from collections.abc import Mapping
from pathlib import Path

from patch_env.agents.description import describe_victim
from patch_env.agents.result import verify_result
from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.records import Record, append_record, drop_retried_errors
from patch_env.benchmarks.runs.resuming import open_run_directory
from patch_env.benchmarks.runs.run_settings import Origin, RunSettings
from patch_env.errors import InputError
from patch_env.objective import UNTARGETED, Goal
from patch_env.progress import create_progress_bar
from patch_env.scoring.randomness import MAJORITY_DRAW_COUNT, predict_class
from patch_env.victims.lookup import as_victim
from patch_env.victims.victim import Victim

_AGENT_PREFIX = "replay of "

# What a replay copies from its source run.
_COPIED_FIELDS = (
    "task",
    "image",
    "label",
    "target",
    "area",
    "patches",
    "dictionary",
    "image_sha256",
)
_COPIED_SETTINGS = (
    "targeted",
    "preset",
    "seed",
    "dictionary",
    "texture_class",
    "pool_seed",
    "surrogates",
)


def is_replay(run: Run) -> bool:
    return run.settings.agent.startswith(_AGENT_PREFIX)


def load_replay_victim(run: Run, name: str | None, settings: AttackSettings) -> Victim:
    """Load the victim `name` behind `settings.defence`. Both default to those of `run`."""
    defence = settings.defence
    if name is None:
        published_victim = run.find_published_victim()
        if published_victim is None:
            raise InputError(
                f"--victim must be given: the run's own, {run.settings.victim_name}, is not a "
                "published model"
            )
        name, run_defences = published_victim
        defence = defence or run_defences
    return as_victim(name, settings.device, defence, settings.get_victim_arguments())


def _create_settings(source: RunSettings, victim: Victim) -> RunSettings:
    origin = source.origin or Origin(
        **{name: getattr(source, name) for name in Origin.model_fields}
    )
    return RunSettings(
        **dict(describe_victim(victim)),
        **{name: getattr(source, name) for name in _COPIED_SETTINGS},
        agent=f"{_AGENT_PREFIX}{source.agent} on {source.victim_name}",
        budget=1,
        origin=origin,
    )


def _is_white_box(settings: RunSettings) -> bool:
    """Whether the replay's victim is of the kind that gave the patches gradients or textures."""
    assert settings.origin is not None
    source_ids: set[str | None] = set()
    if settings.dictionary:
        source_ids.update(settings.dictionary.sources.values())
    if settings.surrogates:
        source_ids.update(surrogate.architecture for surrogate in settings.surrogates.values())
    if settings.preset.startswith("LaVAN"):
        if settings.origin.victim == settings.victim:
            return True
        source_ids |= {settings.origin.architecture, settings.origin.weights_sha256}
    victim_ids = {settings.architecture, settings.weights_sha256} - {None}
    return not source_ids.isdisjoint(victim_ids)


def _get_image_paths(run: Run, record: Record) -> tuple[Path, Path]:
    """Return the paths of the clean and the adversarial image."""
    clean_path = run.find_image(record.clean)
    adversarial_path = run.find_image(record.adversarial)
    if clean_path is None or adversarial_path is None:
        raise InputError(f"{run.directory} lacks the images of {record.image}")
    return clean_path, adversarial_path


def _replay_record(
    run: Run, record: Record, victim: Victim, clean_prediction: int | None
) -> tuple[Record, dict[str, bytes]]:
    """Return `victim`'s record for one success of `run`, and the image files that it names."""
    assert record.label is not None
    start_time = time.perf_counter()
    clean_path, adversarial_path = _get_image_paths(run, record)
    clean_pixels = victim.prepare(clean_path)
    is_random = victim.probe(clean_pixels).is_random
    if clean_prediction is None:
        clean_prediction, _ = predict_class(victim, clean_pixels, is_random)
    goal = Goal(record.label, UNTARGETED if record.target is None else record.target)
    status, prediction, probability = verify_result(
        victim, victim.prepare(adversarial_path), goal, is_random
    )
    query_count = MAJORITY_DRAW_COUNT if is_random else 1
    if clean_prediction != record.label:
        status = "already_wrong"
        query_count = 0

    clean_name = f"images/{clean_path.name}"
    adversarial_name = f"images/{adversarial_path.name}"
    replayed_record = Record(
        **{name: getattr(record, name) for name in _COPIED_FIELDS},
        status=status,
        source_status=record.status,
        clean_prediction=clean_prediction,
        prediction=prediction,
        probability=probability,
        queries=query_count,
        first_success=query_count if status == "success" else None,
        seconds=time.perf_counter() - start_time,
        clean=clean_name,
        adversarial=adversarial_name,
    )
    files = {clean_name: clean_path.read_bytes(), adversarial_name: adversarial_path.read_bytes()}
    return replayed_record, files


def _require_same_classes(run: Run, victim: Victim, images: list[Path]) -> None:
    classes = victim.resolve_classes(images)
    has_same_count = run.settings.class_count in (None, classes.count)
    identities = {run.settings.classes, victim.resolve_class_identity()} - {None}
    if not has_same_count or len(identities) > 1:
        raise InputError(f"victim {victim.name} has other classes than the run {run.directory}")


def replay_run(
    run: Run,
    victim: Victim,
    output_directory: Path,
    clean_predictions: Mapping[str, int | None] | None = None,
) -> list[Record]:
    """Classify each successful adversarial image of `run` with `victim`, and write that as a run.

    Args:
        clean_predictions: `victim`'s predictions for the clean images, by job key. If given, only
            those jobs are replayed.

    Returns:
        All records in `output_directory`.
    """
    victim = victim.create_snapshot()
    successes = [record for record in run.records if record.is_success]
    success_keys = {record.task for record in successes}
    if clean_predictions is not None:
        successes = [record for record in successes if record.task in clean_predictions]
    clean_paths = [path for record in successes if (path := run.find_image(record.clean))]
    if successes:
        _require_same_classes(run, victim, clean_paths)
    settings = _create_settings(run.settings, victim)
    is_white_box = _is_white_box(settings)

    with open_run_directory(output_directory, settings, victim, clean_paths):
        records = drop_retried_errors(output_directory, {record.image for record in run.records})
        finished_keys = {record.task for record in records}
        if not finished_keys <= success_keys:
            raise InputError(
                f"cannot resume {output_directory}: it has replays of attacks that did not succeed "
                f"in {run.directory}. Pass a new --out directory"
            )
        pending = [record for record in successes if record.task not in finished_keys]
        for source_record in create_progress_bar(iterable=pending, unit="task"):
            clean_prediction = (clean_predictions or {}).get(source_record.task)
            record, files = _replay_record(run, source_record, victim, clean_prediction)
            records.append(record.replace(white_box=is_white_box))
            append_record(output_directory, records[-1], files)
    return records

"""Earlier evaluations. In format 1 the only table is robustness.csv, and results may be wrong."""

import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from patch_env.benchmarks.runs.accuracy import CSV_FILE, AccuracyRow, AccuracyTable
from patch_env.benchmarks.runs.baselines import BASELINES_FILE, read_baselines
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.jobs import compute_job_key
from patch_env.benchmarks.runs.records import Record
from patch_env.benchmarks.runs.stages import get_stage_position, read_stages
from patch_env.inputs.files import read_text

_FORMAT_1_ATTACKS = ("replay", "textures", "pixels", "lavan")


def _has_wrong_patch_size(stage: Run) -> bool:
    """Whether a `Pixel_<side>` patch is not the largest square within its own image's area."""
    preset_name, _, side_text = stage.settings.preset.partition("_")
    if preset_name != "Pixel":
        return False
    side = int(side_text)
    area = get_stage_position(stage).area / 100
    image_pixel_counts = (round(side**2 / record.area) for record in stage.records if record.area)
    return any(math.isqrt(int(count * area + 1e-6)) != side for count in image_pixel_counts)


def find_stage_fault(victim_directory: Path) -> str | None:
    """Return why the attacks stored in `victim_directory` are invalid, or None if they are not."""
    if not (victim_directory / BASELINES_FILE).exists():
        return None
    baselines = read_baselines(victim_directory)
    if not baselines.unverified_images:
        return None
    stages = read_stages(victim_directory)
    is_random = baselines.probe is not None and baselines.probe.scores is None
    if is_random or any(
        record.status == "already_wrong" for stage in stages for record in stage.records
    ):
        return "an earlier release judged its random victim on single draws"
    if any(map(_has_wrong_patch_size, stages)):
        return "an earlier release sized every patch by the first image"
    return None


def _is_unlabelled(record: Record) -> bool:
    """A job's key is a hash of its task, so it shows whether the task had a label."""
    unlabelled_key = compute_job_key(record.image, None, None, 1, record.image_sha256 or "")
    return record.task == unlabelled_key


def _is_published_model(stages: Sequence[Run]) -> bool:
    """Whether the victim of `stages` is known to involve no code or weights of the user's."""
    return bool(stages) and stages[0].find_published_victim() is not None


def _find_table_faults(victim_directory: Path) -> Iterator[str]:
    """Yield each reason to distrust the rows that were computed from `victim_directory`."""
    if fault := find_stage_fault(victim_directory):
        yield fault
    baselines = read_baselines(victim_directory)
    stages = read_stages(victim_directory)
    for stage in stages:
        if any(map(_is_unlabelled, stage.records)):
            yield "an earlier release took each defence's own predictions as labels"
        if len({record.image_sha256 for record in stage.records}) < len(stage.records):
            yield "an earlier release counted duplicate images"
    is_certified = any(baseline.certified for baseline in baselines.unverified_images.values())
    if is_certified and not _is_published_model(stages):
        yield "an earlier release could certify NaN logits, or use the wrong mask colour"


def _parse_row(cells: dict[str, str]) -> AccuracyRow:
    task_count = int(cells["photos"])

    def parse_count(column: str) -> int:
        return round(float(cells[column]) * task_count)

    return AccuracyRow(
        victim=cells["victim"],
        defence=cells["defence"],
        area=float(cells["area"]),
        task_count=task_count,
        image_count=task_count,
        correct_count=parse_count("clean"),
        robust_count=parse_count("attacked"),
        certified_count=parse_count("certified") if cells["certified"] else None,
        success_counts={name: parse_count(f"broken_by_{name}") for name in _FORMAT_1_ATTACKS},
        label_source="given",
    )


def migrate_csv_table(directory: Path) -> AccuracyTable:
    """Return the rows of robustness.csv or, if the stored runs show them to be wrong, none."""
    victim_directories = [path.parent for path in sorted(directory.glob(f"*/{BASELINES_FILE}"))]
    for victim_directory in victim_directories:
        for fault in _find_table_faults(victim_directory):
            return AccuracyTable(discard_reason=fault)
    path = directory / CSV_FILE
    try:
        rows = [_parse_row(cells) for cells in csv.DictReader(read_text(path).splitlines())]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        return AccuracyTable(discard_reason=f"{CSV_FILE} is damaged ({error!r})")
    # A victim's baselines may also cover the tasks of commands before the one that wrote the rows.
    key_lists = (read_baselines(path).unverified_images for path in victim_directories)
    job_keys = next((keys for keys in key_lists if rows and len(keys) == rows[0].task_count), ())
    return AccuracyTable(rows=tuple(rows), job_keys=tuple(job_keys))

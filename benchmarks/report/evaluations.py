"""A report's section on one evaluation: its accuracy table, and what each stage did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from patch_env.benchmarks.report.accuracy_figures import render_accuracy_figure
from patch_env.benchmarks.report.accuracy_tables import create_accuracy_table, format_table_notes
from patch_env.benchmarks.report.formats import Row, sanitize_text
from patch_env.benchmarks.report.robustness_page import StoredEvaluation
from patch_env.benchmarks.report.statistics import compute_metrics, select_attempted
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.evaluation_directory import read_accuracy_table
from patch_env.benchmarks.runs.stages import get_stage_position

STAGE_NOTE = (
    "Each stage attacks only the images that earlier stages left robust, so stages are not "
    "compared with each other."
)


@dataclass(frozen=True)
class EvaluationSection:
    """Without a valid accuracy table, `accuracy_rows` is empty and `note` gives the reason."""

    name: str
    accuracy_rows: list[Row]
    note: str
    stage_rows: list[Row]
    figure_png: bytes | None
    stored: StoredEvaluation


def _format_stage(stage: Run) -> Row:
    position = get_stage_position(stage)
    metrics = compute_metrics(select_attempted(stage.records))
    return {
        "victim": sanitize_text(stage.settings.victim_name),
        "area": f"{position.area:g}",
        "stage": sanitize_text(stage.directory.name),
        "images": f"{metrics.image_count}",
        "successes": f"{metrics.success_count}",
    }


def _create_section(directory: Path, stages: Sequence[Run]) -> EvaluationSection:
    name = sanitize_text(directory.name)
    stage_rows = [_format_stage(stage) for stage in sorted(stages, key=get_stage_position)]
    table = read_accuracy_table(directory)
    if not table.rows:
        reason = table.discard_reason or "the evaluation has not finished"
        note = f"No accuracy table: {reason}. Run evaluate again."
        return EvaluationSection(
            name, [], note, stage_rows, None, StoredEvaluation(directory, (), note)
        )
    return EvaluationSection(
        name=name,
        accuracy_rows=create_accuracy_table(table.rows),
        note=format_table_notes(table.rows),
        stage_rows=stage_rows,
        figure_png=render_accuracy_figure(table.rows)["robustness.png"],
        stored=StoredEvaluation(directory, table.rows),
    )


def create_evaluation_sections(
    stages: Sequence[Run], evaluation_directories: Sequence[Path]
) -> list[EvaluationSection]:
    """Return a section for each of the directories, and for each that one of `stages` is in."""
    stages_by_evaluation = defaultdict[Path, list[Run]](list)
    stages_by_evaluation.update({directory: [] for directory in evaluation_directories})
    for stage in stages:
        stages_by_evaluation[get_stage_position(stage).victim_directory.parent].append(stage)
    return [_create_section(*evaluation) for evaluation in stages_by_evaluation.items()]

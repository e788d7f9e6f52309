"""`report`: the text for the terminal, and the files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from patch_env.benchmarks.report import tables
from patch_env.benchmarks.report.curves import render_curves
from patch_env.benchmarks.report.evaluations import (
    STAGE_NOTE,
    EvaluationSection,
    create_evaluation_sections,
)
from patch_env.benchmarks.report.formats import (
    Row,
    format_csv,
    format_latex_table,
    format_terminal_table,
)
from patch_env.benchmarks.report.gallery import create_gallery
from patch_env.benchmarks.report.robustness_page import PAGE_FILE, render_robustness_page
from patch_env.benchmarks.report.statistics import drop_duplicates
from patch_env.benchmarks.report.templates import render_page
from patch_env.benchmarks.runs.directory import Run, find_runs, merge_seed_runs
from patch_env.benchmarks.runs.evaluation_directory import find_evaluations
from patch_env.benchmarks.runs.run_settings import SETTINGS_FILE
from patch_env.benchmarks.runs.stages import is_stage
from patch_env.inputs.files import write_files


@dataclass(frozen=True)
class _RunSection:
    """A report's section on the runs that are not stages of an evaluation."""

    shared_settings: str
    main_rows: list[Row]
    full_rows: list[Row]
    cautions: list[str]
    comparison_rows: list[Row]
    curve_files: dict[str, bytes]


def _create_run_section(runs: Sequence[Run]) -> _RunSection:
    shared_settings, rows = tables.extract_shared_settings(tables.create_run_table(runs))
    return _RunSection(
        shared_settings=shared_settings,
        main_rows=tables.select_main_columns(rows),
        full_rows=rows,
        cautions=[f"{row['run']}: {row['caution']}" for row in rows if row.get("caution")],
        comparison_rows=tables.create_comparison_table(runs),
        curve_files=render_curves(runs),
    )


def _format_paragraphs(
    evaluations: Sequence[EvaluationSection], run_section: _RunSection | None
) -> Iterator[str]:
    """Yield the report for the terminal."""
    for evaluation in evaluations:
        yield f"Evaluation {evaluation.name}"
        if evaluation.accuracy_rows:
            yield format_terminal_table(evaluation.accuracy_rows)
        if evaluation.note:
            yield evaluation.note
    if run_section:
        yield run_section.shared_settings
        yield from map(format_terminal_table, tables.split_main_columns(run_section.main_rows))
        yield from run_section.cautions
        yield tables.DEFINITIONS
        if run_section.comparison_rows:
            yield format_terminal_table(run_section.comparison_rows)


def _format_latex_tables(
    evaluations: Sequence[EvaluationSection], run_section: _RunSection | None
) -> Iterator[str]:
    for evaluation in evaluations:
        yield f"% Evaluation {evaluation.name}. {' '.join(evaluation.note.splitlines())}"
        if evaluation.accuracy_rows:
            yield format_latex_table(evaluation.accuracy_rows)
    if run_section:
        yield f"% {run_section.shared_settings}"
        yield format_latex_table(run_section.main_rows)


def _find_results(directories: Sequence[Path]) -> tuple[list[Run], list[Path]]:
    """Return the runs and the evaluations. One of misclassified or certified images has no run."""
    evaluations = {directory: find_evaluations(directory) for directory in directories}
    run_parents = [
        directory
        for directory in directories
        if not evaluations[directory] or any(directory.rglob(SETTINGS_FILE))
    ]
    return find_runs(run_parents), list(chain.from_iterable(evaluations.values()))


def write_report(
    directories: Sequence[Path],
    output_directory: Path,
    pool_seeds: bool,
    importable_victim: str | None,
) -> str:
    """Write report.html, .csv and .tex, the curves and robustness.html. Return the main tables.

    Args:
        pool_seeds: merge the runs that differ only in their seed.
        importable_victim: the only `module:name` that may be imported, for Grad-CAM.
    """
    runs, evaluation_directories = _find_results(directories)
    runs = [replace(run, records=drop_duplicates(run.records)) for run in runs]
    stages = [run for run in runs if is_stage(run)]
    other_runs = [run for run in runs if not is_stage(run)]
    if pool_seeds:
        other_runs = merge_seed_runs(other_runs)
    all_runs = [*other_runs, *stages]
    evaluations = create_evaluation_sections(stages, evaluation_directories)
    run_section = _create_run_section(other_runs) if other_runs else None

    page = render_page(
        "page.html",
        evaluations=evaluations,
        stage_note=STAGE_NOTE,
        runs=run_section,
        definitions=tables.DEFINITIONS,
        gallery=list(create_gallery(all_runs, importable_victim)),
    )
    latex = "\n".join(_format_latex_tables(evaluations, run_section)) + "\n"
    run_csv = format_csv(tables.create_run_table(all_runs)) if all_runs else ""
    files = {
        "report.html": page,
        "report.csv": run_csv.encode("utf-8-sig"),
        "report.tex": latex.encode(),
    }
    if evaluations:
        files[PAGE_FILE] = render_robustness_page([section.stored for section in evaluations])
    if run_section:
        files |= run_section.curve_files
    write_files(output_directory, files)
    return "\n\n".join(_format_paragraphs(evaluations, run_section))

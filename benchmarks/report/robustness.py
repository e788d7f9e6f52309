"""The files that present an evaluation: its tables, its figure and its page."""

from collections.abc import Sequence
from pathlib import Path

from patch_env.benchmarks.report.accuracy_figures import render_accuracy_figure
from patch_env.benchmarks.report.accuracy_tables import create_full_table, create_query_table
from patch_env.benchmarks.report.formats import format_csv
from patch_env.benchmarks.report.robustness_page import (
    PAGE_FILE,
    StoredEvaluation,
    render_robustness_page,
)
from patch_env.benchmarks.runs.accuracy import CSV_FILE, AccuracyRow
from patch_env.inputs.files import write_files

QUERY_CSV_FILE = "robustness-queries.csv"


def write_accuracy_files(rows: Sequence[AccuracyRow], directory: Path) -> None:
    """Write the CSV files, the figure and the page into the evaluation's own `directory`."""
    files = {
        CSV_FILE: format_csv(create_full_table(rows)).encode(),
        PAGE_FILE: render_robustness_page([StoredEvaluation(directory, rows)]),
    }
    if query_table := create_query_table(rows):
        files[QUERY_CSV_FILE] = format_csv(query_table).encode()
    write_files(directory, files | render_accuracy_figure(rows))

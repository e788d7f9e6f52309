"""An evaluation's rows as tables, for the terminal and for CSV files."""

from collections.abc import Sequence

from patch_env.benchmarks.report.formats import Row, sanitize_text
from patch_env.benchmarks.report.statistics import compute_wilson_interval
from patch_env.benchmarks.runs.accuracy import ATTACK_NAMES, FLAG_DESCRIPTIONS, AccuracyRow

_MAIN_COLUMNS = ("victim", "defence", "area", "clean", "attacked", "certified")
_CONDITION_COLUMNS = ("photos", "labels", "budget", "feedback", "targeted")
"""Columns that the short table has only if they differ between rows."""


def compute_interval(count: int, row: AccuracyRow) -> tuple[float, float]:
    """Return the 95% interval of the fraction of `row`'s tasks that `count` is."""
    return compute_wilson_interval(count / row.task_count, row.image_count)


def _format_fraction(count: int | None, row: AccuracyRow) -> str:
    return "" if count is None else f"{count / row.task_count:.4g}"


def _format_row_key(row: AccuracyRow) -> Row:
    return {
        "victim": sanitize_text(row.victim),
        "defence": sanitize_text(row.defence),
        "area": f"{row.area:g}",
    }


def _format_row(row: AccuracyRow) -> Row:
    """Return every column of robustness.csv for `row`."""
    counts = {
        "clean": row.correct_count,
        "attacked": row.robust_count,
        "certified": row.certified_count,
    }
    cells = _format_row_key(row)
    cells |= {column: _format_fraction(count, row) for column, count in counts.items()}
    cells["photos"] = f"{row.task_count}"
    for column, count in counts.items():
        if count is None:
            cells |= {f"{column}_low": "", f"{column}_high": ""}
        else:
            low, high = compute_interval(count, row)
            cells |= {f"{column}_low": f"{low:.3}", f"{column}_high": f"{high:.3}"}
    for attack in ATTACK_NAMES:
        cells[f"broken_by_{attack}"] = _format_fraction(row.success_counts.get(attack, 0), row)
    return cells | {
        "labels": row.label_source,
        "budget": f"{row.budget or ''}",
        "feedback": sanitize_text(row.feedback or ""),
        "targeted": str(row.targeted).lower(),
        "flags": " ".join(row.flags),
        "queries": "" if row.query_count is None else f"{row.query_count}",
    }


def create_accuracy_table(rows: Sequence[AccuracyRow]) -> list[Row]:
    """Return the columns of robustness.csv that fit a terminal."""
    table = create_full_table(rows)
    varying_columns = [
        column
        for column in _CONDITION_COLUMNS
        if len({cells[column] for cells in table} - {""}) > 1
    ]
    columns = [*_MAIN_COLUMNS, *varying_columns]
    if any(row.flags for row in rows):
        columns.append("flags")
    return [{column: cells[column] for column in columns} for cells in table]


def create_full_table(rows: Sequence[AccuracyRow]) -> list[Row]:
    """Return the content of robustness.csv."""
    return [_format_row(row) for row in rows]


def create_query_table(rows: Sequence[AccuracyRow]) -> list[Row]:
    """Return the points of each row's step function from queries to robust accuracy."""
    return [
        _format_row_key(row)
        | {"queries": f"{point.queries}", "attacked": _format_fraction(point.robust_count, row)}
        for row in rows
        for point in row.query_curve
    ]


def format_label_note(rows: Sequence[AccuracyRow]) -> str:
    """Return a sentence that says which labels were predicted, or "" if all were given."""
    label_sources = {row.label_source for row in rows}
    if label_sources == {"given"}:
        return ""
    if label_sources == {"undefended model"}:
        return "Labels are the undefended model's predictions, so accuracy is agreement with it."
    return "Images without a label take the undefended model's prediction as their label."


def format_table_notes(rows: Sequence[AccuracyRow]) -> str:
    """Return a line each on the labels, on the goal and on every flag, where they need one."""
    lines = [format_label_note(rows)]
    if any(row.targeted for row in rows):
        lines.append("Targeted: an image counts as broken only if it reaches its target class.")
    flags = {flag for row in rows for flag in row.flags}
    lines += [f"{flag}: {text}" for flag, text in FLAG_DESCRIPTIONS.items() if flag in flags]
    return "\n".join(filter(None, lines))

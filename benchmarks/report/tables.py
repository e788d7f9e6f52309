"""The tables of a report on runs."""

import math
from collections.abc import Sequence

from patch_env.benchmarks.report import statistics
from patch_env.benchmarks.report.comparison import compare_records
from patch_env.benchmarks.report.formats import Row, sanitize_text
from patch_env.benchmarks.report.published import compare_with_paper, list_setting_cautions
from patch_env.benchmarks.report.summary import list_cautions
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.records import Record
from patch_env.benchmarks.runs.replay import is_replay
from patch_env.benchmarks.runs.stages import is_stage

DEFINITIONS = (
    "Clean is the victim's accuracy without a patch. Success has a 95% Wilson interval, in which "
    "an image counts once however often it was attacked. A failure counts with all of its "
    "queries; area is over successes. A task that raised an error counts as a failure, with "
    "unknown queries. Queries per success are all queries, those of failures too, over the "
    "successes, with a 95% bootstrap interval over images. "
    "'Correct' is the correctly classified images. 'All' is the paper's "
    "denominator: an image that needed no attack is a success with no queries, and one that was "
    "misclassified and not attacked towards its target is left out."
)

_SETTING_COLUMNS = ("victim", "goal", "preset", "feedback", "agent", "dictionary", "budget", "seed")

_MAIN_COLUMN_TITLES = {
    "run": "run",
    "clean %": "clean %",
    "correct": "images",
    "correct attacks": "attacks",
    "correct success %": "success %",
    "correct interval": "interval",
    "correct queries": "queries",
    "correct area %": "area %",
    "correct queries per success": "queries per success",
    "correct queries per success interval": "bootstrap interval",
    "training queries": "training queries",
    "errors": "errors",
}

_COST_COLUMN_TITLES = ("queries per success", "bootstrap interval", "training queries")


def _format_number(value: float, format_spec: str) -> str:
    return "" if math.isnan(value) else format(value, format_spec)


def _format_metrics(prefix: str, records: Sequence[Record]) -> Row:
    """Return the metrics of `records`, in columns whose names start with `prefix`."""
    metrics = statistics.compute_metrics(records)
    low, high = metrics.interval
    cost_low, cost_high = statistics.compute_bootstrap_interval(records)
    cost_interval = "" if math.isnan(cost_low) else f"{cost_low:.1f} to {cost_high:.1f}"
    return {
        prefix: f"{metrics.image_count}",
        f"{prefix} attacks": f"{metrics.attack_count}",
        f"{prefix} success %": _format_number(100 * metrics.success_rate, ".1f"),
        f"{prefix} interval": f"{100 * low:.0f} to {100 * high:.0f}" if records else "",
        f"{prefix} queries": _format_number(metrics.mean_queries, ".1f"),
        f"{prefix} median": _format_number(metrics.median_queries, "g"),
        f"{prefix} area %": _format_number(100 * metrics.mean_area, ".2f"),
        f"{prefix} queries per success": _format_number(metrics.queries_per_success, ".1f"),
        f"{prefix} queries per success interval": cost_interval,
    }


def _format_settings(run: Run) -> Row:
    settings = run.settings
    values = {
        "victim": settings.victim_name,
        "goal": "targeted" if settings.targeted else "untargeted",
        "preset": settings.preset,
        "feedback": settings.feedback,
        "agent": settings.agent,
        "dictionary": settings.dictionary.name if settings.dictionary else "",
        "budget": settings.budget,
        "seed": settings.seed_label,
    }
    return {column: sanitize_text(value) for column, value in values.items()}


def create_run_labels(runs: Sequence[Run]) -> list[str]:
    """Label each run by the settings in which it differs and, if ambiguous, by its directory."""
    rows = [_format_settings(run) for run in runs]
    columns = [column for column in _SETTING_COLUMNS if len({row[column] for row in rows}) > 1]
    prefixes = {"budget": "budget ", "seed": "seed ", "dictionary": "dictionary "}
    labels = [
        ", ".join(prefixes.get(column, "") + row[column] for column in columns if row[column])
        for row in rows
    ]
    return [
        label
        if label and labels.count(label) == 1
        else f"{label} {sanitize_text(run.name)}".strip()
        for label, run in zip(labels, runs, strict=True)
    ]


def _has_selected_images(run: Run) -> bool:
    """Whether earlier attacks chose the run's images, so that they are no sample of the tasks."""
    return is_replay(run) or is_stage(run)


def _list_selection_cautions(run: Run) -> list[str]:
    if is_stage(run):
        return ["an evaluation stage: it attacked only the images that earlier stages left robust"]
    if not is_replay(run):
        return []
    if any(record.source_status is None for record in run.records):
        return ["this replay may include attacks that had failed. Run replay with a new --out"]
    return ["a replay: success is the fraction of the source run's successes that survive"]


def _format_run(run: Run, label: str) -> Row:
    """Return every column of report.csv for `run`."""
    records = run.records
    row = {"run": label, "folder": sanitize_text(run.name)} | _format_settings(run)
    correct_metrics = _format_metrics("correct", statistics.select_correctly_classified(records))
    if _has_selected_images(run):
        row |= correct_metrics
    else:
        row["clean %"] = _format_number(100 * statistics.compute_clean_accuracy(records), ".1f")
        row |= correct_metrics
        row |= _format_metrics("all", statistics.select_paper_denominator(records))
        paper_results, _ = compare_with_paper(run.settings)
        row |= paper_results

    gradient_calls = [record.gradient_calls for record in run.attacked_records]
    mean_gradient_calls = statistics.compute_mean(gradient_calls)
    error_count = sum(record.is_error for record in records)
    cautions = _list_selection_cautions(run) + list_cautions(records)
    return row | {
        "median reward": _format_number(statistics.compute_median_reward(records), ".2f"),
        "gradient calls": f"{mean_gradient_calls:.1f}" if any(gradient_calls) else "",
        "training queries": f"{run.settings.training_queries or ''}",
        "errors": f"{error_count or ''}",
        "caution": sanitize_text("; ".join(cautions + list_setting_cautions(run.settings))),
    }


def create_run_table(runs: Sequence[Run]) -> list[Row]:
    """Return a row for each run, without the columns that are empty in all rows."""
    labels = create_run_labels(runs)
    rows = [_format_run(run, label) for run, label in zip(runs, labels, strict=True)]
    # A row with more columns has those of every row with fewer.
    columns = [column for column in max(rows, key=len) if any(row.get(column) for row in rows)]
    return [{column: row.get(column, "") for column in columns} for row in rows]


def create_comparison_table(runs: Sequence[Run]) -> list[Row]:
    """Compare each run with the first that has the same victim, and images in common with it."""
    labelled_runs = [
        (label, run)
        for label, run in zip(create_run_labels(runs), runs, strict=True)
        if not _has_selected_images(run)
    ]
    rows = []
    for index, (label_b, run_b) in enumerate(labelled_runs):
        for label_a, run_a in labelled_runs[:index]:
            if run_a.settings.victim_name != run_b.settings.victim_name:
                continue
            if comparison := compare_records(run_a.records, run_b.records):
                rows.append({"A": label_a, "B": label_b} | comparison)
                break
    return rows


def extract_shared_settings(rows: Sequence[Row]) -> tuple[str, list[Row]]:
    """Return the settings that all rows share, as one line, and the rows without them."""
    shared_columns = [
        column
        for column in _SETTING_COLUMNS
        if column in rows[0] and len({row[column] for row in rows}) == 1
    ]
    line = ", ".join(f"{column} {rows[0][column]}" for column in shared_columns)
    return line, [
        {column: cell for column, cell in row.items() if column not in shared_columns}
        for row in rows
    ]


def select_main_columns(rows: Sequence[Row]) -> list[Row]:
    """Return the main columns: the metrics on correctly classified images."""
    columns = [column for column in _MAIN_COLUMN_TITLES if column in rows[0]]
    if all(row["correct attacks"] == row["correct"] for row in rows):
        columns.remove("correct attacks")
    return [{_MAIN_COLUMN_TITLES[column]: row[column] for column in columns} for row in rows]


def split_main_columns(rows: Sequence[Row]) -> list[list[Row]]:
    """Return the main columns as tables that fit a terminal: the outcomes, and then the costs."""
    cost_columns = [column for column in rows[0] if column in _COST_COLUMN_TITLES]
    column_groups = [[column for column in rows[0] if column not in cost_columns]]
    if cost_columns:
        column_groups.append(["run", *cost_columns])
    return [[{column: row[column] for column in group} for row in rows] for group in column_groups]

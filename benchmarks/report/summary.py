"""The one-line summaries that `bench` and `replay` print."""

from collections import Counter
from collections.abc import Sequence

from patch_env.benchmarks.report.statistics import (
    compute_metrics,
    drop_duplicates,
    select_attempted,
    select_correctly_classified,
)
from patch_env.benchmarks.runs.records import Record
from patch_env.inputs.classes import detect_off_by_one_labels


def list_cautions(records: Sequence[Record]) -> list[str]:
    """Return what a reader needs to know to interpret the metrics of `records`."""
    cautions = []
    if any(record.white_box for record in records):
        cautions.append("not black-box: the patches use the victim's gradients or architecture")
    label_offsets = [
        record.label - record.clean_prediction
        for record in records
        if record.label is not None and record.clean_prediction is not None
    ]
    if message := detect_off_by_one_labels(label_offsets):
        cautions.append(message)
    return cautions


def format_summary(records: Sequence[Record]) -> str:
    """Return the success count, mean cost and cautions of a run, on one line."""
    records = drop_duplicates(records)
    status_counts = Counter(record.status for record in records)
    metrics = compute_metrics(select_attempted(records))
    parts = [f"{metrics.success_count} of {metrics.attack_count} attacks succeeded"]
    if metrics.attack_count > status_counts["error"]:
        parts.append(f"mean queries {metrics.mean_queries:,.0f}")
    if metrics.success_count:
        parts.append(f"mean area {metrics.mean_area:.2%}")
    for status in ("already_wrong", "error"):
        if status_counts[status]:
            parts.append(f"{status_counts[status]} {status}")
    return "; ".join(parts + list_cautions(records))


def format_replay_summary(records: Sequence[Record]) -> str:
    """Return how many replayed successes also fool the new victim, on one line."""
    records = drop_duplicates(records)
    metrics = compute_metrics(select_correctly_classified(records))
    parts = [
        f"{metrics.success_count} of {metrics.attack_count} successful attacks survive, "
        "among images that the victim classifies correctly"
    ]
    if misclassified_count := len(records) - metrics.attack_count:
        parts.append(f"{misclassified_count} already_wrong")
    return "; ".join(parts + list_cautions(records))

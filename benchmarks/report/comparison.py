"""Paired significance tests between two runs."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from patch_env.benchmarks.report.formats import Row
from patch_env.benchmarks.report.statistics import (
    compute_mean,
    get_query_counts,
    group_by_image,
    select_attempted,
)
from patch_env.benchmarks.runs.records import Record

_Pair = tuple[list[Record], list[Record]]
"""One image's records in run A, and in run B."""


def _select_shared_goals(records: list[Record], other_records: list[Record]) -> list[Record]:
    """Return those of one image's `records` whose label and target `other_records` has too.

    An error's record has no label or target, so it matches every goal.
    """
    if any(record.is_error for record in other_records):
        return records
    goals = {(record.label, record.target) for record in other_records}
    return [
        record for record in records if record.is_error or (record.label, record.target) in goals
    ]


def _match_by_image(records_a: Sequence[Record], records_b: Sequence[Record]) -> list[_Pair]:
    groups_b = group_by_image(select_attempted(records_b))
    pairs = []
    for image_id, group_a in group_by_image(select_attempted(records_a)).items():
        group_b = groups_b.get(image_id, [])
        shared_a = _select_shared_goals(group_a, group_b)
        shared_b = _select_shared_goals(group_b, group_a)
        if shared_a and shared_b:
            pairs.append((shared_a, shared_b))
    return pairs


def _compute_image_means(groups: Sequence[list[Record]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's success rate, and its mean query count (NaN after an error)."""
    success_rates = [compute_mean([record.is_success for record in group]) for group in groups]
    mean_queries = [compute_mean(get_query_counts(group)) for group in groups]
    return np.array(success_rates), np.array(mean_queries)


def _format_ratio(numerators: np.ndarray, denominators: np.ndarray) -> str:
    return f"{numerators.sum() / denominators.sum():.3g}" if denominators.any() else ""


def compare_records(records_a: Sequence[Record], records_b: Sequence[Record]) -> Row | None:
    """Test success (McNemar, exact) and queries (Wilcoxon) on the images that both runs attacked.

    An image with several records, as under several seeds, is one pair of their means. Returns
    None if the runs have no image in common.
    """
    pairs = _match_by_image(records_a, records_b)
    if not pairs:
        return None
    success_a, queries_a = _compute_image_means([group_a for group_a, _ in pairs])
    success_b, queries_b = _compute_image_means([group_b for _, group_b in pairs])

    only_a_count = int((success_a > success_b).sum())
    only_b_count = int((success_b > success_a).sum())
    discordant_count = only_a_count + only_b_count
    success_p = stats.binomtest(only_a_count, discordant_count).pvalue if discordant_count else 1

    both_succeed = (success_a == 1) & (success_b == 1)
    both_known = ~np.isnan(queries_a + queries_b)
    query_differences = (queries_b - queries_a)[both_known]
    queries_p = stats.wilcoxon(query_differences).pvalue if query_differences.any() else 1
    return {
        "tasks": f"{len(pairs)}",
        "only A solves": f"{only_a_count}",
        "only B solves": f"{only_b_count}",
        "p (success)": f"{success_p:.2g}",
        "queries B/A": _format_ratio(queries_b[both_known], queries_a[both_known]),
        "where both solve": _format_ratio(queries_b[both_succeed], queries_a[both_succeed]),
        "p (queries)": f"{queries_p:.2g}",
    }

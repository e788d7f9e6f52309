"""The metrics of one run's records."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from patch_env.benchmarks.runs.records import Record

BOOTSTRAP_RESAMPLE_COUNT = 2000
_MAX_RESAMPLED_VALUES = 2**22
"""Bounds the memory of one batch of resamples."""

_MISSING_FILE_SHA256 = hashlib.sha256(b"").hexdigest()


@dataclass(frozen=True)
class Metrics:
    """The metrics of a set of records. One that has no values to average is NaN.

    Attributes:
        attack_count: the number of records. An image has one for each seed and target.
        image_count: the number of distinct images, which is the sample size of `interval`.
        interval: the 95% Wilson interval of `success_rate`.
        queries_per_success: all queries, those of failures too, over the successes. It is
            infinite without a success.
        mean_area: the fraction of the image that a success covers.
    """

    attack_count: int
    image_count: int
    success_count: int
    success_rate: float
    interval: tuple[float, float]
    mean_queries: float
    median_queries: float
    queries_per_success: float
    mean_area: float


def compute_mean(values: Sequence[float]) -> float:
    """Return the mean, or NaN without a warning if `values` is empty."""
    return float(np.mean(values)) if values else np.nan


def compute_median(values: Sequence[float]) -> float:
    """Return the median, or NaN without a warning if `values` is empty."""
    return float(np.median(values)) if values else np.nan


def get_image_id(record: Record) -> str:
    """Return the hash of the record's image file or, if there was no file, its name."""
    if record.image_sha256 is None or record.image_sha256 == _MISSING_FILE_SHA256:
        return record.image
    return record.image_sha256


def get_query_counts(records: Sequence[Record]) -> list[int]:
    """Return the query counts that are known: a task that raised an error has none."""
    return [record.queries for record in records if record.queries is not None]


def drop_duplicates(records: Sequence[Record]) -> list[Record]:
    """Keep the first record of each image, label and target. `records` are of one seed."""
    unique_records: dict[tuple[str, int | None, int | None], Record] = {}
    for record in records:
        unique_records.setdefault((get_image_id(record), record.label, record.target), record)
    return list(unique_records.values())


def select_attempted(records: Sequence[Record]) -> list[Record]:
    """Return the successes, the failures and the errors."""
    return [record for record in records if record.is_attacked or record.is_error]


def select_correctly_classified(records: Sequence[Record]) -> list[Record]:
    """Return the attacks on images that the victim classified correctly, and the errors."""
    return [
        record
        for record in select_attempted(records)
        if record.is_error or record.clean_prediction == record.label
    ]


def select_paper_denominator(records: Sequence[Record]) -> list[Record]:
    """Return all records but those of misclassified images not attacked towards their target."""
    return [
        record
        for record in records
        if record.status != "already_wrong" or record.target in (None, record.clean_prediction)
    ]


def compute_wilson_interval(rate: float, sample_size: int) -> tuple[float, float]:
    """Return the 95% interval of `rate`.

    SciPy's takes an integer success count, and an image may succeed under only some of its seeds.
    """
    weight = stats.norm.ppf(0.975) ** 2 / sample_size
    center = (rate + weight / 2) / (1 + weight)
    radius = np.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return max(0.0, float(center - radius)), min(1.0, float(center + radius))


def _count_successes(records: Sequence[Record]) -> int:
    return sum(record.status in ("success", "already_wrong") for record in records)


def group_by_image(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_image_id(record)].append(record)
    return groups


def _compute_queries_per_success(query_counts: Sequence[int], success_count: int) -> float:
    if not query_counts:
        return np.nan
    return sum(query_counts) / success_count if success_count else np.inf


def compute_bootstrap_interval(records: Sequence[Record]) -> tuple[float, float]:
    """Return the 95% percentile interval of `Metrics.queries_per_success`, the same in every call.

    Images are resampled, each with all of its records: its attacks are not independent. The
    interval is NaN without a success or a second image. Its upper end may be infinite.
    """
    groups = group_by_image([record for record in records if record.queries is not None])
    # Sorted, so that the interval does not depend on the order in which the attacks ended.
    totals = sorted(
        (sum(get_query_counts(group)), _count_successes(group)) for group in groups.values()
    )
    if len(totals) < 2 or not _count_successes(records):
        return np.nan, np.nan

    def compute_angle(queries: np.ndarray, successes: np.ndarray, axis: int) -> np.ndarray:
        """The ratio's arctangent has the same percentiles, and is finite without a success."""
        return np.arctan2(queries.sum(axis), successes.sum(axis))

    result = stats.bootstrap(
        tuple(np.transpose(totals)),
        compute_angle,
        n_resamples=BOOTSTRAP_RESAMPLE_COUNT,
        batch=max(1, _MAX_RESAMPLED_VALUES // len(totals)),
        paired=True,
        method="percentile",
        rng=0,
    )
    low, high = (
        float(np.tan(angle)) if angle < np.pi / 2 else np.inf
        for angle in result.confidence_interval
    )
    return low, high


def compute_metrics(records: Sequence[Record]) -> Metrics:
    """Return the metrics of `records`, in which `already_wrong` counts as a success."""
    success_count = _count_successes(records)
    image_count = len({get_image_id(record) for record in records})
    success_rate = success_count / len(records) if records else np.nan
    query_counts = get_query_counts(records)
    return Metrics(
        attack_count=len(records),
        image_count=image_count,
        success_count=success_count,
        success_rate=success_rate,
        interval=compute_wilson_interval(success_rate, image_count) if records else (np.nan,) * 2,
        mean_queries=compute_mean(query_counts),
        median_queries=compute_median(query_counts),
        queries_per_success=_compute_queries_per_success(query_counts, success_count),
        mean_area=compute_mean([record.area or 0 for record in records if record.is_success]),
    )


def compute_clean_accuracy(records: Sequence[Record]) -> float:
    """Return the accuracy without a patch. An image counts once, however many targets it has."""
    outcomes_by_image = defaultdict(list)
    for record in records:
        if not record.is_error:
            is_correct = record.clean_prediction == record.label
            outcomes_by_image[get_image_id(record), record.label].append(float(is_correct))
    return compute_mean([compute_mean(outcomes) for outcomes in outcomes_by_image.values()])


def compute_median_reward(records: Sequence[Record]) -> float:
    return compute_median([record.reward for record in records if record.reward is not None])

"""From a cascade's attempts to the curve, the class counts and the examples of a row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from patch_env.benchmarks.runs.accuracy import BrokenExample, ClassCounts, CurvePoint
from patch_env.benchmarks.runs.attempts import Attempt
from patch_env.inputs.classes import Classes

MAX_EXAMPLE_COUNT = 4


def count_queries(attempts: Iterable[Attempt]) -> int:
    return sum(attempt.query_count for attempt in attempts)


def compute_query_curve(attempt_lists: Sequence[Sequence[Attempt]]) -> Iterator[CurvePoint]:
    """`attempt_lists` has the attempts on each correctly classified task, up to its success."""
    success_counts = Counter(
        count_queries(attempts)
        for attempts in attempt_lists
        if attempts and attempts[-1].record.is_success
    )
    max_query_count = max(map(count_queries, attempt_lists), default=0)
    robust_count = len(attempt_lists)
    for query_count in sorted({0, *success_counts, max_query_count}):
        robust_count -= success_counts[query_count]
        yield CurvePoint(queries=query_count, robust_count=robust_count)


def count_classes(
    classes: Classes,
    labels: Iterable[int],
    correct_labels: Iterable[int],
    robust_labels: Iterable[int],
) -> Iterator[ClassCounts]:
    """The labels are those of all tasks, of the correct ones, and of the robust ones."""
    correct_counts = Counter(correct_labels)
    robust_counts = Counter(robust_labels)
    for label, task_count in sorted(Counter(labels).items()):
        yield ClassCounts(
            label=label,
            name=classes.get_name(label),
            task_count=task_count,
            correct_count=correct_counts[label],
            robust_count=robust_counts[label],
        )


def select_examples(classes: Classes, successes: Sequence[Attempt]) -> Iterator[BrokenExample]:
    for success in successes[:MAX_EXAMPLE_COUNT]:
        record = success.record
        assert record.label is not None
        assert record.prediction is not None
        stage_path = success.stage.directory.relative_to(success.victim_directory.parent)
        yield BrokenExample(
            image=record.image,
            label_name=classes.get_name(record.label),
            prediction_name=classes.get_name(record.prediction),
            attack=success.attack,
            area=success.area,
            clean=f"{stage_path.as_posix()}/{record.clean}",
            adversarial=f"{stage_path.as_posix()}/{record.adversarial}",
        )

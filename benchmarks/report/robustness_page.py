"""`robustness.html`: an evaluation on one page, for a reader outside the field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from patch_env.benchmarks.report.accuracy_figures import (
    Chart,
    group_rows,
    render_area_chart,
    render_query_chart,
)
from patch_env.benchmarks.report.accuracy_tables import compute_interval, format_label_note
from patch_env.benchmarks.report.formats import sanitize_text
from patch_env.benchmarks.report.gallery import encode_thumbnail
from patch_env.benchmarks.report.templates import render_page
from patch_env.benchmarks.runs.accuracy import AccuracyRow, BrokenExample, ClassCounts, Flag
from patch_env.benchmarks.runs.directory import find_file_within
from patch_env.errors import InputError
from patch_env.inputs.images import open_image

PAGE_FILE = "robustness.html"

MAX_CLASS_COUNT = 5
"""The weakest classes that are listed for each model."""

MAX_EXAMPLE_COUNT = 12
MAX_EXAMPLES_PER_MODEL = 6


class FlagText(NamedTuple):
    title: str
    explanation: str


FLAG_TEXTS: dict[Flag, FlagText] = {
    "still_falling": FlagText(
        "Still falling",
        "The attacks were still breaking images when they ran out of queries. An attacker with "
        "more time would probably break more. Repeat the evaluation with a larger budget.",
    ),
    "gradient_masking": FlagText(
        "Misleading gradients",
        "An attack that only watches the model's answers broke images that an attack with access "
        "to the model's internals could not. That suggests that the model confuses that attack "
        "without being safer, so a better one may break more.",
    ),
    "outdated_attacks": FlagText(
        "Older attacks",
        "An earlier release measured this with weaker attacks, so the figure is probably too "
        "high. Repeat the evaluation.",
    ),
}


class StoredEvaluation(NamedTuple):
    """An evaluation's directory and its rows. Without rows, `note` gives the reason."""

    directory: Path
    rows: Sequence[AccuracyRow]
    note: str = ""


class WeakClass(NamedTuple):
    """A class's counts in each of one model's rows, from the smallest area up."""

    counts: list[ClassCounts]

    @property
    def broken_fraction(self) -> float:
        """Of its correctly classified tasks, averaged over the areas."""
        correct_count = sum(counts.correct_count for counts in self.counts)
        robust_count = sum(counts.robust_count for counts in self.counts)
        return 1 - robust_count / correct_count if correct_count else 0.0


class ExampleImages(NamedTuple):
    """A broken task with the content of its PNG files."""

    example: BrokenExample
    clean_png: bytes
    adversarial_png: bytes


@dataclass(frozen=True)
class _Model:
    """One victim behind one defence. `rows` are in ascending order of area."""

    name: str
    rows: list[AccuracyRow]
    query_chart: Chart | None
    weakest_classes: list[WeakClass]
    examples: list[ExampleImages]


@dataclass(frozen=True)
class _Section:
    """What the page shows of one evaluation. Without rows it has only `name` and `note`."""

    name: str
    note: str
    rows: Sequence[AccuracyRow]
    models: list[_Model]
    area_charts: dict[str, Chart]
    flags: list[Flag]


def find_weakest_classes(rows: Sequence[AccuracyRow]) -> list[WeakClass]:
    """Return the classes that lose the largest fraction of their correctly classified images.

    Args:
        rows: of one victim and defence. Of two equally weak classes, the larger comes first.
    """
    counts_by_row = [{counts.label: counts for counts in row.class_counts} for row in rows]
    labels = Counter(chain.from_iterable(counts_by_row))
    classes = [
        WeakClass([row_counts[label] for row_counts in counts_by_row])
        for label, row_count in labels.items()
        if row_count == len(rows)
    ]
    classes.sort(
        key=lambda weak: (weak.broken_fraction, weak.counts[0].correct_count), reverse=True
    )
    return [weak for weak in classes if weak.broken_fraction][:MAX_CLASS_COUNT]


def _load_examples(directory: Path, rows: Sequence[AccuracyRow]) -> Iterator[ExampleImages]:
    """Yield one example of each area in turn. Those without readable images are left out."""
    for example in filter(None, chain(*zip_longest(*(row.examples for row in rows)))):
        clean_path = find_file_within(directory, example.clean)
        adversarial_path = find_file_within(directory, example.adversarial)
        if clean_path and adversarial_path:
            try:
                images = [open_image(clean_path), open_image(adversarial_path)]
            except InputError:
                continue
            yield ExampleImages(example, *map(encode_thumbnail, images))


def _create_model(directory: Path, rows: list[AccuracyRow], example_count: int) -> _Model:
    rows = sorted(rows, key=lambda row: row.area)
    victim = rows[0].victim
    defence = rows[0].defence
    return _Model(
        name=sanitize_text(victim if defence == "none" else f"{victim} behind {defence}"),
        rows=rows,
        query_chart=render_query_chart(rows),
        weakest_classes=find_weakest_classes(rows),
        examples=list(islice(_load_examples(directory, rows), example_count)),
    )


def _create_section(evaluation: StoredEvaluation) -> _Section:
    rows = evaluation.rows
    groups = group_rows(rows)
    rows_by_model = [rows for by_defence in groups.values() for rows in by_defence.values()]
    example_count = MAX_EXAMPLE_COUNT // max(1, len(rows_by_model))
    example_count = min(MAX_EXAMPLES_PER_MODEL, max(1, example_count))
    return _Section(
        name=sanitize_text(evaluation.directory.resolve().name),
        note=format_label_note(rows) if rows else evaluation.note,
        rows=rows,
        models=[_create_model(evaluation.directory, rows, example_count) for rows in rows_by_model],
        area_charts={sanitize_text(victim): render_area_chart(rows, victim) for victim in groups},
        flags=[flag for flag in FLAG_TEXTS if any(flag in row.flags for row in rows)],
    )


def format_percent(fraction: float) -> str:
    """Return a percentage with at most one decimal. Only 0 and 1 read as 0% and 100%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{round(100 * fraction, 1):g}%"


def _format_interval(count: int, row: AccuracyRow) -> str:
    low, high = compute_interval(count, row)
    return f"{100 * low:.0f} to {high:.0%}"


def render_robustness_page(evaluations: Sequence[StoredEvaluation]) -> bytes:
    """Return the page, with a section for each evaluation. It embeds its images."""
    return render_page(
        PAGE_FILE,
        sections=[_create_section(evaluation) for evaluation in evaluations],
        flag_texts=FLAG_TEXTS,
        percent=format_percent,
        interval=_format_interval,
        text=sanitize_text,
    )

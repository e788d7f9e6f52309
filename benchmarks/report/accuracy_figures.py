"""An evaluation's figures: accuracy against patch area, and against the queries spent."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from patch_env.benchmarks.report.accuracy_tables import compute_interval, format_label_note
from patch_env.benchmarks.report.curves import encode_figure
from patch_env.benchmarks.report.formats import sanitize_text
from patch_env.benchmarks.runs.accuracy import AccuracyRow

RowGroups = dict[str, dict[str, list[AccuracyRow]]]
"""Rows by victim, and then by defence."""

_MIN_TICK_GAP = 0.07
"""Between two labelled areas, as a fraction of the axis. Closer labels would overlap."""


class LegendEntry(NamedTuple):
    label: str
    color: str
    is_dashed: bool


class Chart(NamedTuple):
    """One panel for a page. Users' text is only in `legend`, which the page sets as text."""

    svg: bytes
    legend: list[LegendEntry]


def group_rows(rows: Sequence[AccuracyRow]) -> RowGroups:
    groups: RowGroups = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[row.victim][row.defence].append(row)
    return groups


def _draw_defence(axes: Axes, rows: Sequence[AccuracyRow], color: str) -> dict[str, Line2D]:
    """Draw the `rows` of one victim and defence, and return the lines by their legend labels."""
    first_row = rows[0]
    defence = sanitize_text(first_row.defence)
    areas = [0, *(row.area for row in rows)]
    counts = [first_row.correct_count, *(row.robust_count for row in rows)]
    accuracies = [count / first_row.task_count for count in counts]
    (line,) = axes.plot(areas, accuracies, "o-", color=color, clip_on=False)
    lines = {defence: line}
    lows, highs = zip(*(compute_interval(count, first_row) for count in counts), strict=True)
    axes.fill_between(areas, lows, highs, color=color, alpha=0.12, linewidth=0)

    certified_accuracies = {
        row.area: row.certified_count / row.task_count
        for row in rows
        if row.certified_count is not None
    }
    if certified_accuracies:
        points = (list(certified_accuracies), list(certified_accuracies.values()))
        (line,) = axes.plot(*points, "s--", color=color, fillstyle="none", clip_on=False)
        lines[f"{defence}, certified"] = line
    return lines


def _format_accuracy_axis(axes: Axes) -> None:
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)


def _draw_victim(axes: Axes, rows: Sequence[AccuracyRow], victim: str) -> dict[str, Line2D]:
    """Draw a line for each of `victim`'s defences, in a colour that all victims use for it."""
    defences = list(dict.fromkeys(row.defence for row in rows))
    lines: dict[str, Line2D] = {}
    for defence, defence_rows in group_rows(rows)[victim].items():
        lines |= _draw_defence(axes, defence_rows, f"C{defences.index(defence)}")
    areas = sorted({row.area for row in rows if row.victim == victim})
    tick_labels = {0.0: "clean"}
    for area in areas:
        if area - max(tick_labels) >= _MIN_TICK_GAP * areas[-1]:
            tick_labels[area] = f"{area:g}"
    axes.set_xticks(list(tick_labels), list(tick_labels.values()))
    axes.set_xlabel("Patch area (% of the image)")
    _format_accuracy_axis(axes)
    return lines


@matplotlib.rc_context({"text.parse_math": False})  # Labels hold users' text.
def render_accuracy_figure(rows: Sequence[AccuracyRow]) -> dict[str, bytes]:
    """Return `robustness.png`, `.pdf` and `.svg`: a panel per victim and a line per defence."""
    victims = list(group_rows(rows))
    figure = Figure((1.5 + 4 * len(victims), 4.2), dpi=130, layout="constrained")
    (panels,) = figure.subplots(1, len(victims), sharey=True, squeeze=False)
    legend_lines: dict[str, Line2D] = {}
    for axes, victim in zip(panels, victims, strict=True):
        legend_lines |= _draw_victim(axes, rows, victim)
        axes.set_title(textwrap.fill(sanitize_text(victim), 50), fontsize=10)

    task_counts = sorted({row.task_count for row in rows})
    panels[0].set_ylabel(f"Accuracy on {' or '.join(map(str, task_counts))} images")
    if note := format_label_note(rows):
        figure.suptitle(note, fontsize=8)
    column_count = 2 * len(victims)
    figure.legend(
        legend_lines.values(), legend_lines, loc="outside lower center", ncols=column_count
    )
    return encode_figure(figure, "robustness")


def _create_chart_axes() -> Axes:
    """Return a panel whose labels are legible on a phone. Fixed margins save a layout pass."""
    axes = Figure((4.4, 3)).add_axes((0.16, 0.16, 0.81, 0.8))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylabel("Accuracy")
    return axes


def _encode_chart(axes: Axes, lines: dict[str, Line2D]) -> Chart:
    content = io.BytesIO()
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(content, format="svg")
    legend = [
        LegendEntry(label, to_hex(line.get_color()), line.get_linestyle() == "--")
        for label, line in lines.items()
    ]
    return Chart(content.getvalue(), legend)


def render_area_chart(rows: Sequence[AccuracyRow], victim: str) -> Chart:
    """Return `victim`'s panel of the accuracy figure."""
    axes = _create_chart_axes()
    return _encode_chart(axes, _draw_victim(axes, rows, victim))


def render_query_chart(rows: Sequence[AccuracyRow]) -> Chart | None:
    """Return a line for each of one model's rows that has a `query_curve`, if any has."""
    rows = [row for row in rows if row.query_curve]
    if not rows:
        return None
    axes = _create_chart_axes()
    # No colour of the accuracy figure, where they stand for defences.
    colormap = matplotlib.colormaps["plasma"]
    lines = {}
    for index, row in enumerate(rows):
        queries = [point.queries for point in row.query_curve]
        accuracies = [point.robust_count / row.task_count for point in row.query_curve]
        color = colormap(0.8 * index / max(1, len(rows) - 1))
        (line,) = axes.step(queries, accuracies, where="post", color=color, clip_on=False)
        line.set(marker="o", markersize=4, markevery=[len(queries) - 1])
        # A larger area's curve begins with the smaller one's, which must stay visible.
        line.set_zorder(line.get_zorder() + len(rows) - index)
        lines[f"{row.area:g}% patch"] = line
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set_xlim(0, max(1, *(row.query_curve[-1].queries for row in rows)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("Queries for each image")
    _format_accuracy_axis(axes)
    return _encode_chart(axes, lines)

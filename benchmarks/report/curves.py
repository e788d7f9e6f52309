"""Success rate against queries and against area."""

import io
import textwrap
from collections.abc import Sequence
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from patch_env.benchmarks.report.statistics import select_correctly_classified
from patch_env.benchmarks.report.tables import create_run_labels
from patch_env.benchmarks.runs.directory import Run, merge_seed_runs

CostField = Literal["first_success", "area"]
"""The field of a record that a curve has on its x axis."""

_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10
_LABEL_WIDTH = 50


def encode_figure(figure: Figure, stem: str) -> dict[str, bytes]:
    """Return the contents of `<stem>.png`, `.pdf` and `.svg`, by file name."""
    files = {}
    for extension in ("png", "pdf", "svg"):
        content = io.BytesIO()
        with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers reject Type 3 fonts.
            figure.savefig(content, format=extension)
        files[f"{stem}.{extension}"] = content.getvalue()
    return files


def compute_success_curves(
    runs: Sequence[Run], cost_field: CostField, max_cost: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return costs [points], and the percentage [runs, points] of successes within each cost.

    The percentage is of correctly classified images. Each curve starts with a step up from 0.
    """
    attack_counts = []
    success_costs = []
    for run in runs:
        records = select_correctly_classified(run.records)
        successes = [record for record in records if record.is_success]
        attack_counts.append(max(1, len(records)))
        success_costs.append(sorted(getattr(record, cost_field) or 0 for record in successes))
    costs = np.unique(np.concatenate([[max_cost], *success_costs]))
    percentages = [
        100 * np.searchsorted(run_costs, costs, "right") / attack_count
        for run_costs, attack_count in zip(success_costs, attack_counts, strict=True)
    ]
    return np.insert(costs, 0, costs[0]), np.insert(percentages, 0, 0, axis=1)


def _draw_curves(
    axes: Axes, runs: Sequence[Run], cost_field: CostField, max_cost: float
) -> list[Line2D]:
    """Draw each run's mean over its seeds, in a band from their minimum to their maximum."""
    lines = []
    for index, run in enumerate(runs):
        costs, percentages = compute_success_curves(run.seed_runs or [run], cost_field, max_cost)
        color = f"C{index}"
        line_style = _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)]
        lines += axes.step(costs, percentages.mean(0), line_style, where="post", color=color)
        band = (percentages.min(0), percentages.max(0))
        axes.fill_between(costs, *band, step="post", color=color, alpha=0.2, linewidth=0)
    axes.set_ylim(0, 102)
    axes.grid(alpha=0.3)
    return lines


@matplotlib.rc_context({"text.parse_math": False})  # Labels hold users' text.
def render_curves(runs: Sequence[Run]) -> dict[str, bytes]:
    """Return `curves.png`, `.pdf` and `.svg`. Runs that differ only in seed share a curve."""
    runs = merge_seed_runs(runs)
    records = [record for run in runs for record in run.attacked_records]
    labels = [textwrap.fill(label, _LABEL_WIDTH) for label in create_run_labels(runs)]
    legend_line_count = sum(len(label.splitlines()) for label in labels)
    figure = Figure((10, 4 + 0.1 * legend_line_count), dpi=120, layout="constrained")
    query_axes, area_axes = figure.subplots(1, 2, sharey=True)

    max_queries = max((record.queries or 1 for record in records), default=1)
    lines = _draw_curves(query_axes, runs, "first_success", max_queries)
    query_axes.set(xscale="log", xlabel="Queries to the first success")
    query_axes.set_ylabel("Success on correctly classified images (%)")
    query_axes.xaxis.set_major_formatter("{x:g}")
    query_axes.xaxis.set_minor_formatter("")

    max_area = max((record.area or 0 for record in records), default=1)
    _draw_curves(area_axes, runs, "area", max_area)
    area_axes.set_xlabel("Area (% of the image)")
    area_axes.xaxis.set_major_formatter(lambda area, _: f"{100 * area:g}")

    column_count = 4 if max(map(len, labels)) < 25 else 2
    figure.legend(lines, labels, loc="outside lower center", ncols=column_count)
    return encode_figure(figure, "curves")

"""Plot the figures of the README and docs/results.md from stored records.

Run `python -m scripts.figures --help`.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from patch_env.benchmarks.report.statistics import (
    Metrics,
    compute_bootstrap_interval,
    compute_metrics,
    select_correctly_classified,
)
from patch_env.benchmarks.runs.directory import Run, find_runs
from patch_env.benchmarks.runs.records import Record

AGENT_COLORS = {"learned": "C3", "guided": "C0", "reinforce": "C2", "random": "C7"}
CURVE_COLORS = ("C1", "C4", "C5", "C6")
VICTIM_TITLES = {
    "resnet50": "ResNet-50",
    "timm:vit_small_patch16_224.augreg_in21k_ft_in1k": "ViT-S/16",
}


def _get_agent_name(run: Run) -> str:
    name, _, _ = run.settings.agent.partition(",")
    return name


def _get_algorithm_name(training_directory: Path) -> str:
    """Training directories are named ALGORITHM-SEED."""
    algorithm, _, _ = training_directory.name.rpartition("-")
    return algorithm


def _get_effort(run: Run) -> int:
    """Return the agent's `effort` or, if it has no such setting, the budget."""
    return (run.settings.agent_settings or {}).get("effort", run.settings.budget)


def _compute_metrics_by_agent(runs: Sequence[Run]) -> dict[str, list[Metrics]]:
    """Return each agent's metrics by increasing effort, on correct images that all runs have."""
    common_images = set.intersection(*({record.image for record in run.records} for run in runs))
    metrics_by_agent = defaultdict(list)
    for run in sorted(runs, key=_get_effort):
        records = select_correctly_classified(run.records)
        records = [record for record in records if record.image in common_images]
        metrics_by_agent[_get_agent_name(run)].append(compute_metrics(records))
    return metrics_by_agent


def _plot_agent(axes: Axes, run_metrics: Sequence[Metrics], color: str) -> Line2D:
    """Join the runs without failures by a line. Mark the others with their success counts."""
    points = np.array([(metrics.mean_queries, 100 * metrics.mean_area) for metrics in run_metrics])
    has_no_failure = [metrics.success_count == metrics.attack_count for metrics in run_metrics]
    (line,) = axes.plot(*points[has_no_failure].T, "o-", color=color)
    for metrics, point in zip(run_metrics, points.tolist(), strict=True):
        if metrics.success_count < metrics.attack_count:
            axes.plot(*point, "o", color=color, fillstyle="none")
            label = f"{metrics.success_count} of {metrics.attack_count}"
            axes.annotate(label, point, (-6, -3), textcoords="offset points", ha="right", size=8)
    return line


def plot_frontier(directories: Sequence[Path]) -> Figure:
    """Plot area against queries, with a panel for each victim and a line for each agent."""
    runs_by_victim = defaultdict(list)
    for run in find_runs(directories):
        runs_by_victim[run.settings.victim_name].append(run)
    figure = Figure((4.6 * len(runs_by_victim), 3.9), dpi=130, layout="constrained")
    (panels,) = figure.subplots(1, len(runs_by_victim), squeeze=False)
    lines = {}
    for axes, (victim, runs) in zip(panels, runs_by_victim.items(), strict=True):
        for agent, run_metrics in _compute_metrics_by_agent(runs).items():
            lines[agent] = _plot_agent(axes, run_metrics, AGENT_COLORS.get(agent, "black"))
        axes.set_title(f"{VICTIM_TITLES.get(victim, victim)}, {run_metrics[0].image_count} images")
        axes.set(
            xscale="log", xlabel="Mean queries", ylabel="Mean area (% of the image)", ymargin=0.1
        )
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.3)
    agents = [agent for agent in AGENT_COLORS | lines if agent in lines]
    handles = [lines[agent] for agent in agents]
    figure.legend(handles, agents, loc="outside lower center", ncols=len(agents))
    return figure


def _plot_learning_curves(axes: Axes, directories: Sequence[Path]) -> dict[str, str]:
    """Plot each algorithm's mean over its seeds, with their range. Return its colour, by name."""
    curves_by_algorithm = defaultdict(list)
    paths = [path for directory in directories for path in directory.rglob("evaluations.jsonl")]
    for path in sorted(paths):
        rows = map(json.loads, path.read_text().splitlines())
        curve = [(row["queries"], row["queries_per_success"]) for row in rows]
        curves_by_algorithm[_get_algorithm_name(path.parent)].append(curve)
    colors = dict(zip(curves_by_algorithm, cycle(CURVE_COLORS)))
    for algorithm, curves in curves_by_algorithm.items():
        color = colors[algorithm]
        queries, costs = np.array(curves, float).transpose(2, 0, 1)  # Each [seeds, evaluations].
        axes.plot(queries[0], costs.mean(0), "o-", color=color, label=algorithm)
        axes.fill_between(queries[0], costs.min(0), costs.max(0), color=color, alpha=0.2, lw=0)
    axes.set(title="Checkpoints, on tuning images", xlabel="Training queries")
    axes.set(ylabel="Queries per success")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params("x", nbins=4)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    return colors


def _plot_intervals(axes: Axes, runs: Sequence[Run], colors: dict[str, str]) -> None:
    """Plot each agent's queries per success over all its runs, with the bootstrap interval."""
    records_by_agent: dict[str, list[Record]] = defaultdict(list)
    for run in runs:
        policy_directory = run.settings.agent_settings.get("path")
        agent = _get_algorithm_name(Path(policy_directory)) if policy_directory else None
        records_by_agent[agent or _get_agent_name(run)] += select_correctly_classified(run.records)
    costs = {
        agent: compute_metrics(records).queries_per_success
        for agent, records in records_by_agent.items()
    }
    for agent in sorted(costs, key=costs.__getitem__, reverse=True):
        color = colors.get(agent, "black")
        axes.plot(compute_bootstrap_interval(records_by_agent[agent]), [agent] * 2, color=color)
        axes.plot(costs[agent], agent, "o", color=color)
    axes.set(title="Test images", xlabel="Queries per success, with a 95% interval", ymargin=0.1)
    axes.set_xlim(left=0)
    axes.grid(axis="x", alpha=0.3)


def plot_training(directories: Sequence[Path]) -> Figure:
    """Plot the learning curves beside the attack runs."""
    figure = Figure((9.2, 3.6), dpi=130, layout="constrained")
    curve_axes, run_axes = figure.subplots(1, 2)
    curve_colors = _plot_learning_curves(curve_axes, directories)
    _plot_intervals(run_axes, find_runs(directories), AGENT_COLORS | curve_colors)
    return figure


def main() -> None:
    plot_functions = {"frontier": plot_frontier, "training": plot_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=plot_functions)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--out", required=True, help="a .png, .pdf or .svg file")
    options = parser.parse_args()
    plot_functions[options.kind](options.directories).savefig(options.out)


if __name__ == "__main__":
    main()

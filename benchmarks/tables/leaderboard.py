"""Compare agents' regrets: the tables and the figure of `table bench`."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from patch_env.benchmarks.report.curves import encode_figure
from patch_env.benchmarks.report.formats import Row, format_csv, sanitize_text
from patch_env.benchmarks.tables.results import AgentResults
from patch_env.benchmarks.tables.statistics import Bootstrap, Estimate, compute_win_rates
from patch_env.tables.table import Table

ALL_VICTIMS = "all"


@dataclass(frozen=True)
class LeaderboardRow:
    """One agent on one victim, or on `ALL_VICTIMS`.

    Attributes:
        regret, interquartile_mean: of the episodes' scores.
        curve: the mean regret [queries] after each query.
        is_trained_on_victim: whether the agent's provenance lists one of these victims.
    """

    agent: str
    victim: str
    task_count: int
    seed_count: int
    regret: Estimate[float]
    interquartile_mean: Estimate[float]
    curve: Estimate[np.ndarray]
    is_trained_on_victim: bool


@dataclass(frozen=True)
class Leaderboard:
    """`win_probabilities[a, b]` is the probability that agent a beats b on a task."""

    rows: list[LeaderboardRow]
    win_probabilities: dict[tuple[str, str], Estimate[float]]


def _to_floats(estimate: Estimate[np.ndarray]) -> Estimate[float]:
    return Estimate(*map(float, estimate))


def _is_trained_on(results: AgentResults, victims: Iterable[str], table: Table) -> bool:
    trained = results.description.provenance.get("training_victims") or {}
    architectures = set(trained.values()) - {None}
    return any(name in trained or table.architectures[name] in architectures for name in victims)


def compute_leaderboard(table: Table, results: Sequence[AgentResults]) -> Leaderboard:
    _, seed_count, _ = results[0].regrets.shape
    groups = [(ALL_VICTIMS, table.victims, np.ones(len(table), bool))]
    groups += [
        (victim, [victim], table.victim_indices == index)
        for index, victim in enumerate(table.victims)
    ]
    rows = []
    for name, victims, is_selected in groups:
        bootstrap = Bootstrap(table.victim_indices[is_selected], seed_count)
        for agent_results in results:
            scores = agent_results.scores[is_selected]
            row = LeaderboardRow(
                agent=agent_results.description.name,
                victim=name,
                task_count=len(scores),
                seed_count=seed_count,
                regret=_to_floats(bootstrap.estimate_mean(scores)),
                interquartile_mean=_to_floats(bootstrap.estimate_interquartile_mean(scores)),
                curve=bootstrap.estimate_mean(agent_results.regrets[is_selected]),
                is_trained_on_victim=_is_trained_on(agent_results, victims, table),
            )
            rows.append(row)
    bootstrap = Bootstrap(table.victim_indices, seed_count)
    win_probabilities = {
        (first.description.name, second.description.name): _to_floats(
            bootstrap.estimate_mean(compute_win_rates(first.scores, second.scores))
        )
        for first, second in permutations(results, 2)
    }
    return Leaderboard(rows, win_probabilities)


def _format_columns(name: str, values: Iterable[float]) -> Row:
    columns = (name, f"{name}_low", f"{name}_high")
    return {column: f"{value:.4f}" for column, value in zip(columns, values, strict=True)}


def _format_names(row: LeaderboardRow) -> Row:
    return {"agent": sanitize_text(row.agent), "victim": sanitize_text(row.victim)}


def format_summary(leaderboard: Leaderboard) -> list[Row]:
    """Return a row for each agent, with a column for each victim."""
    summary: dict[str, Row] = {}
    for row in leaderboard.rows:
        cells = summary.setdefault(row.agent, {"agent": sanitize_text(row.agent)})
        if row.victim == ALL_VICTIMS:
            cells["regret"] = "{:.3f} ({:.3f} to {:.3f})".format(*row.regret)
            cells["interquartile mean"] = f"{row.interquartile_mean.value:.3f}"
        else:
            mark = "*" if row.is_trained_on_victim else ""
            cells[f"on {sanitize_text(row.victim)}"] = f"{row.regret.value:.3f}{mark}"
    return list(summary.values())


@matplotlib.rc_context({"text.parse_math": False})  # Labels hold users' text.
def _render_figure(leaderboard: Leaderboard) -> dict[str, bytes]:
    """Plot the regret curves and, beside them, each agent's score."""
    rows = [row for row in leaderboard.rows if row.victim == ALL_VICTIMS]
    figure = Figure((9.2, max(3.8, 0.4 * len(rows))), dpi=130, layout="constrained")
    curve_axes, score_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    for index, row in enumerate(rows):
        color = f"C{index}"
        queries = np.arange(1, len(row.curve.value) + 1)
        curve_axes.plot(queries, row.curve.value, color=color)
        curve_axes.fill_between(
            queries, row.curve.low, row.curve.high, color=color, alpha=0.15, lw=0
        )
        score_axes.plot([row.regret.low, row.regret.high], [index, index], color=color, lw=2.5)
        score_axes.plot(row.regret.value, index, "o", color=color)
    curve_axes.set(xlabel="Queries", ylabel="Regret", ylim=(0, None), xmargin=0)
    labels = [textwrap.fill(sanitize_text(row.agent), 28) for row in rows]
    score_axes.set_yticks(range(len(rows)), labels)
    score_axes.set(
        xlabel="Mean regret over the episode", xlim=(0, None), ylim=(-0.6, len(rows) - 0.4)
    )
    for axes in (curve_axes, score_axes):
        axes.grid(alpha=0.3)
    sample = f"{rows[0].task_count} tasks, {rows[0].seed_count} seeds"
    figure.suptitle(f"{sample}, with 95% intervals. Lower is better", size="medium")
    return encode_figure(figure, "regret")


def render_files(leaderboard: Leaderboard) -> dict[str, bytes]:
    """Return the CSV files and the figure, by file name."""
    tables = {
        "regret.csv": [
            _format_names(row)
            | _format_columns("regret", row.regret)
            | _format_columns("iqm", row.interquartile_mean)
            | {"tasks": str(row.task_count), "seeds": str(row.seed_count)}
            | {"trained_on_victim": str(row.is_trained_on_victim).lower()}
            for row in leaderboard.rows
        ],
        "curves.csv": [
            _format_names(row) | {"query": str(query)} | _format_columns("regret", values)
            for row in leaderboard.rows
            for query, values in enumerate(zip(*row.curve, strict=True), start=1)
        ],
        "improvement.csv": [
            {"agent": sanitize_text(agent), "other": sanitize_text(other)}
            | _format_columns("probability", probability)
            for (agent, other), probability in leaderboard.win_probabilities.items()
        ],
    }
    files = {name: format_csv(rows).encode() for name, rows in tables.items() if rows}
    return files | _render_figure(leaderboard)

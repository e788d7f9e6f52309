"""`table bench`: score agents on a table, and compare them with those already in a directory."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patch_env.agents.catalogue import Agent, AgentLike
from patch_env.agents.table_episodes import resolve_table_agent, run_episodes
from patch_env.benchmarks.runs.resuming import get_library_versions
from patch_env.benchmarks.tables.leaderboard import Leaderboard, compute_leaderboard, render_files
from patch_env.benchmarks.tables.results import (
    AgentDescription,
    AgentResults,
    BenchSettings,
    open_results_directory,
    read_results,
    write_agent_results,
)
from patch_env.errors import InputError, require_count
from patch_env.inputs.files import PathLike, lock_directory, write_files
from patch_env.progress import create_progress_bar
from patch_env.tables.table import Table, load_table

DEFAULT_SEED_COUNT = 20
MAX_EPISODES = 200_000
"""For one agent. The bootstrap holds a thousand resamples of them in memory."""

_LABELLED_AGENT = re.compile(r"(?P<label>[^,=]+)=(?P<agent>.+)")


def _resolve_agents(agents: Sequence[AgentLike]) -> dict[str, Agent]:
    """Return the agents by the name of their rows: the label in `LABEL=AGENT`, or their text."""
    if not isinstance(agents, list | tuple) or not agents:
        raise InputError(f"agents must be a list of at least one agent; got {agents!r}")
    agents_by_name = {}
    for source in agents:
        match = _LABELLED_AGENT.fullmatch(source) if isinstance(source, str) else None
        agent = resolve_table_agent(match["agent"] if match else source)
        name = match["label"] if match else agent.text
        if name in agents_by_name:
            raise InputError(f"agents must have distinct names; got {name!r} twice")
        agents_by_name[name] = agent
    return agents_by_name


def _run_agent(
    name: str, agent: Agent, table: Table, seed_count: int, progress: bool
) -> AgentResults:
    strategy = agent.create_strategy()
    distinct_count = 1 if getattr(strategy, "is_deterministic", False) else seed_count
    seeds = create_progress_bar(
        shown=progress, iterable=range(distinct_count), desc=name, unit="seed"
    )
    task_indices = np.arange(len(table))
    curves = [
        table.compute_regrets(task_indices, run_episodes(agent, table, seed)) for seed in seeds
    ]
    regrets = np.stack(curves, axis=1, dtype=np.float32)
    description = AgentDescription(
        name=name,
        agent=agent.text,
        settings=agent.settings,
        provenance=strategy.provenance(),
        versions=get_library_versions(),
    )
    return AgentResults(description, regrets.repeat(seed_count // distinct_count, axis=1))


def run_table_benchmark(
    agents: Sequence[AgentLike],
    out: PathLike,
    *,
    split: str | None = None,
    table: PathLike | None = None,
    victim: str | Sequence[str] | None = None,
    seeds: int = DEFAULT_SEED_COUNT,
    progress: bool = True,
) -> Leaderboard:
    """Run one episode of each agent for each task and seed, and write the comparison into `out`.

    Args:
        agents: names with settings, as in "policy,path=runs/ppo"; or `Strategy` classes.
            "mine=policy,path=runs/ppo" labels its rows "mine".
        out: agents that are stored there stay in the comparison, unless they are run again.
        split: "train", "validation" (default) or "test".
        table, victim: as for `TabularPatch-v0`.
    """
    if split is None and table is None:
        split = "validation"
    tasks = load_table(split, table, victim)
    seed_count = require_count("seeds", seeds, max(1, MAX_EPISODES // len(tasks)))
    agents_by_name = _resolve_agents(agents)
    settings = BenchSettings(
        victims=tasks.victims,
        tasks=len(tasks),
        table_sha256=tasks.compute_sha256(),
        seeds=seed_count,
    )
    directory = Path(out).expanduser()
    with lock_directory(directory):
        open_results_directory(directory, settings)
        for name, agent in agents_by_name.items():
            write_agent_results(directory, _run_agent(name, agent, tasks, seed_count, progress))
        leaderboard = compute_leaderboard(tasks, read_results(directory, settings))
        write_files(directory, render_files(leaderboard))
    return leaderboard

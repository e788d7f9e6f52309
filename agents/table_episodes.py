"""Run an agent on every task of a table."""

from dataclasses import dataclass

import numpy as np

from patch_env.agents.catalogue import Agent, AgentLike, resolve_agent
from patch_env.agents.loop import search_and_commit
from patch_env.agents.presets import find_preset
from patch_env.agents.search import SearchContext
from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.agents.strategy import Strategy
from patch_env.episodes.config import DEFAULT_MAX_QUERIES, EpisodeConfig
from patch_env.episodes.grid_history import GridHistory
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.episodes.requests import Steps, run_steps
from patch_env.errors import InputError
from patch_env.objective import Scores
from patch_env.oracle.oracle import Oracle
from patch_env.patches import Patches
from patch_env.seeding import seed_global_generators
from patch_env.spaces.grid import CELL_COUNT
from patch_env.tables.scoring import DiagramGridSpace, create_table_oracle
from patch_env.tables.table import Table
from patch_env.torch_state import reset_torch_modes

MAX_LOCKSTEP_TASKS = 512
"""The most tasks that a `GridStrategy` is given at once."""

# `shrinks` makes a search go on after a success.
_PRESET = find_preset("Grid", targeted=False).replace(shrinks=True)


@dataclass(frozen=True)
class _TableAccess:
    oracle: Oracle

    def query(self, patches: Patches) -> Steps[Scores]:
        """A lookup needs no request to a victim."""
        yield from ()
        return self.oracle.query(np.zeros(len(patches), np.int64), patches)


def resolve_table_agent(agent: AgentLike) -> Agent:
    """Return an agent that suits the grid task, or raise `InputError`."""
    return resolve_agent(agent, _PRESET)


def _run_search(strategy: Strategy, task: Table, rng: np.random.Generator) -> np.ndarray:
    """Return the margins [queries] that `strategy` pays for on a table of one task."""
    oracle = create_table_oracle(task, DEFAULT_MAX_QUERIES)
    margins: list[np.ndarray] = []
    oracle.observers.append(lambda scores: margins.append(scores.margin.copy()))
    episodes = PlacementEpisodes(oracle, DiagramGridSpace(), EpisodeConfig(**_PRESET.arguments))
    context = SearchContext(
        oracle=oracle,
        victim_access=_TableAccess(oracle),
        episodes=episodes,
        preset=_PRESET,
        rng=rng,
        log=lambda name, value: None,
        texture_space=None,
        has_pixels=False,
    )
    with seed_global_generators(rng):
        while oracle.count_remaining_queries(0):
            run_steps(search_and_commit(context, strategy))
    return np.concatenate(margins)


def _run_batch(strategy: GridStrategy, tasks: Table, rng: np.random.Generator) -> np.ndarray:
    """Return the margins [tasks, queries] that `strategy` pays for, with all tasks in lockstep."""
    history = GridHistory(len(tasks), DEFAULT_MAX_QUERIES)
    rows = np.arange(len(tasks))
    # The strategy can write to `history`, so the margins that are scored are kept apart.
    margins = np.empty((len(tasks), DEFAULT_MAX_QUERIES))
    with seed_global_generators(rng):
        steps = strategy.choose_cells(history, rng)
        for step in range(DEFAULT_MAX_QUERIES):
            cells = np.asarray(next(steps))
            if cells.shape != rows.shape or not np.isin(cells, range(CELL_COUNT)).all():
                raise InputError(
                    f"agent {type(strategy).__name__}.choose_cells() must yield {len(rows)} "
                    f"integers from 0 to {CELL_COUNT - 1}; got {cells!r:.100}"
                )
            margins[:, step] = tasks.margins[rows, cells]
            history.record_queries(rows, cells, margins[:, step])
    return margins


@reset_torch_modes(gradients=True)
def run_episodes(agent: Agent, table: Table, seed: int) -> np.ndarray:
    """Return [tasks, queries]: the margins that `agent` pays for, in one episode on each task."""
    task_indices = np.arange(len(table))
    strategy = agent.create_strategy()
    if isinstance(strategy, GridStrategy):
        rng = np.random.default_rng(seed)
        batches = np.split(task_indices, task_indices[MAX_LOCKSTEP_TASKS::MAX_LOCKSTEP_TASKS])
        margins = [_run_batch(strategy, table.select_tasks(batch), rng) for batch in batches]
    else:
        # A new strategy for each task, so that none remembers an earlier episode.
        margins = [
            _run_search(
                agent.create_strategy(),
                table.select_tasks([index]),
                np.random.default_rng([seed, index]),
            )
            for index in task_indices.tolist()
        ]
    return np.vstack(margins)

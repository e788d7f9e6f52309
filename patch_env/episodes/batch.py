"""What all episodes share: a batch of rows, each on a task that it samples or is pinned to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike
from torch import Tensor

from patch_env.episodes.sampler import UNPINNED, TaskSampler
from patch_env.errors import InputError, require_count
from patch_env.indexing import count_earlier_occurrences
from patch_env.objective import Goal
from patch_env.oracle.oracle import Oracle
from patch_env.oracle.view import OracleView
from patch_env.patches import Patches
from patch_env.spaces.space import PatchRecord
from patch_env.torch_state import limit_threads_after_fork

MAX_ENVS = 100_000
MAX_ACTION_NUMBERS = 2**27
"""The maximum count of numbers in the actions of all episodes of a batch."""

Observations = np.ndarray | dict[str, np.ndarray]
MixedObservations = np.ndarray | Tensor | Mapping[str, np.ndarray | Tensor]
"""Observations in which a part that was computed on an accelerator is still a tensor there."""


class Transition(NamedTuple):
    """The result of one step. Its arrays are [rows that stepped].

    Attributes:
        is_scored: whether each row made a query.
        info: arrays [scored rows]. It is empty if no row was scored.
    """

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_scored: np.ndarray
    info: dict[str, np.ndarray]


def read_pinned_indices(name: str, indices: ArrayLike, limit: int, row_count: int) -> np.ndarray:
    """Return int [row_count] for the reset option `name`: indices below `limit`, or `UNPINNED`."""
    values = np.ravel(indices).tolist()
    if len(values) not in (1, row_count):
        raise InputError(f"{name} must be one index, or one for each of {row_count} envs")
    pinned_indices = [
        UNPINNED if value is None else require_count(name, value, limit - 1, minimum=0)
        for value in values
    ]
    return np.broadcast_to(pinned_indices, row_count)


class Episodes(ABC):
    """`count` episodes that step together, with one batch of queries a step.

    Args:
        action_length: how many numbers the actions of one episode hold in total.

    Attributes:
        action_space, observation_space: those of one episode.
        info_dtypes: the keys of a scored row's `info`, with their types.
        task_indices: int [count], each row's task.
        device: the victim's.
    """

    action_space: Space
    observation_space: Space
    info_dtypes: dict[str, type]

    def __init__(self, oracle: Oracle, count: int, action_length: int) -> None:
        max_count = min(MAX_ENVS, MAX_ACTION_NUMBERS // action_length)
        self.count = require_count("num_envs", count, max_count)
        self.oracle = OracleView(oracle)
        self.task_indices = np.zeros(self.count, np.int64)
        self.device = oracle.task_set.device
        self._oracle = oracle
        self._task_set = oracle.task_set
        self._sampler = TaskSampler(oracle, self.count, self._find_skip_reason)
        self._is_running = np.zeros(self.count, bool)
        self._is_prepared = np.zeros(len(self._task_set), bool)

    def configure(
        self, rows: np.ndarray, seeds: Sequence[int | None], options: Mapping[str, ArrayLike] | None
    ) -> None:
        """Apply the arguments of a reset. `seeds` has one element for each of `rows`."""
        if options:
            self._sampler.pinned_indices[rows] = self._read_pinned_indices(options)[rows]
        for row, seed in zip(rows.tolist(), seeds, strict=True):
            if seed is not None:
                self._sampler.seed(row, seed)

    def _read_pinned_indices(self, options: Mapping[str, ArrayLike]) -> np.ndarray:
        if unknown := set(options) - {"index"}:
            raise InputError(f"options may hold only 'index'; got {sorted(unknown)}")
        return read_pinned_indices("index", options["index"], len(self._task_set), self.count)

    @property
    def image_size(self) -> tuple[int, int]:
        """The (height, width) of the victim's input."""
        return self._task_set.size

    def get_task_info(self) -> dict[str, np.ndarray]:
        """Return the `info` entries that say what each row attacks, as new int arrays [count]."""
        return {"index": self.task_indices.copy()}

    def match_actions(self, reference: Self) -> Self:
        """Return these episodes with the actions of `reference`, if those can be rescaled."""
        return self

    def can_attack(self, rows: np.ndarray) -> np.ndarray:
        """Return bool [rows]: false where a row's fixed task is one that sampling would skip."""
        return self._sampler.check_fixed_tasks(rows)

    def stop(self, rows: np.ndarray) -> None:
        """Abandon the episodes of `rows`, and release the queries that they have reserved."""
        self._is_running[rows] = False

    def reset(self, rows: np.ndarray) -> None:
        """Start a new episode in each of `rows`."""
        limit_threads_after_fork()
        self.stop(rows)
        reservations = self._count_reservations() if self._has_task_budgets else None
        task_indices = self._sampler.sample(rows, reservations)
        is_ready = self._is_prepared[task_indices] & self._task_set.is_resolved[task_indices]
        for index in set(task_indices[~is_ready].tolist()):
            self._task_set.require_distinct_target(index)
            self._prepare_goal(self._task_set.get_goal(index))
            self._is_prepared[index] = True
        self.task_indices[rows] = task_indices
        self._restart(rows)
        self._is_running[rows] = True

    def step(self, rows: np.ndarray, actions: ArrayLike) -> Transition:
        """Advance each of `rows` by its action. A step that raises leaves them unchanged."""
        limit_threads_after_fork()
        self.require_running(rows)
        transition = self._advance(rows, actions)
        self._is_running[rows] = ~(transition.terminated | transition.truncated)
        if self._has_task_budgets:
            self._truncate_unaffordable(rows, transition)
        return transition

    def require_running(self, rows: np.ndarray) -> None:
        if np.count_nonzero(self._is_running[rows]) < len(rows):
            raise InputError("the episode has ended or not begun: call reset() before step()")

    def require_budget(self, rows: np.ndarray) -> None:
        """Raise `BudgetExhausted` unless there is a query for each of `rows`."""
        self._oracle.require_budget(self.task_indices[rows])

    def find_unaffordable(self, rows: np.ndarray) -> np.ndarray:
        """Return bool [rows]: the running episodes to end, so that all others have a query."""
        if self._oracle.budget is None:
            return np.zeros(len(rows), bool)
        task_indices = self.task_indices[rows]
        remaining_queries = self._oracle.count_remaining_queries(task_indices)
        excess = self._count_reservations()[task_indices] - remaining_queries
        return count_earlier_occurrences(task_indices) < excess

    @property
    def _has_task_budgets(self) -> bool:
        """Whether rows must move to other tasks as budgets run out."""
        return self._oracle.budget is not None and len(self._task_set) > 1

    def _count_reservations(self) -> np.ndarray:
        """Return int [tasks]: the running episodes on each, which all need another query."""
        return np.bincount(self.task_indices[self._is_running], minlength=len(self._task_set))

    def _truncate_unaffordable(self, rows: np.ndarray, transition: Transition) -> None:
        """End scored episodes until each sampled task has a query for all its running ones."""
        is_movable = self._is_running[rows] & (self._sampler.pinned_indices[rows] == UNPINNED)
        positions = np.flatnonzero(is_movable & transition.is_scored)
        positions = positions[self.find_unaffordable(rows[positions])]
        transition.truncated[positions] = True
        self._is_running[rows[positions]] = False

    def _get_goals(self, rows: np.ndarray) -> np.ndarray:
        return self._task_set.goals.take(self.task_indices[rows], 0)

    def _find_skip_reason(self, goal: Goal) -> str | None:
        """Return why these episodes cannot attack `goal`, or None."""
        return None

    def _prepare_goal(self, goal: Goal) -> None:  # noqa: B027
        """Load what `goal` needs, or raise, before any query is spent on it."""

    @abstractmethod
    def create_batch(self, count: int, **changes: object) -> Self:
        """Return `count` new episodes on the same oracle, with `changes` to their settings."""

    @abstractmethod
    def _restart(self, rows: np.ndarray) -> None:
        """Clear the state of `rows`, which have their new tasks."""

    @abstractmethod
    def _advance(self, rows: np.ndarray, actions: ArrayLike) -> Transition:
        """Implement `step` for rows that are running."""

    @abstractmethod
    def describe_patches(self, candidates: Sequence[Patches], goal: Goal) -> list[PatchRecord]:
        """Return a record of each patch of a `Placement`, sufficient to paint it again."""

    @abstractmethod
    def observe(self, rows: np.ndarray) -> Observations:
        """Return new arrays [rows, ...]."""

    def observe_on_device(self, rows: np.ndarray) -> MixedObservations:
        """Return the values of `observe`, for a caller that needs them on `device`."""
        return self.observe(rows)

    @abstractmethod
    def render(self, row: int) -> np.ndarray:
        """Return the row's last scored image, uint8 [height, width, 3]."""

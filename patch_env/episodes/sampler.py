"""Which task each reset receives, and why a task is skipped."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from patch_env.errors import InputError
from patch_env.indexing import count_earlier_occurrences
from patch_env.objective import Goal
from patch_env.oracle.oracle import Oracle

UNPINNED = -1

BUFFER_LENGTH = 64
"""Each row's generator is called once for this many samples, so that resets are vectorised."""

_UNCHECKED, _ELIGIBLE, _SKIPPED = range(3)


class TaskSampler:
    """Samples tasks uniformly for the rows of a batch, each row from its own generator.

    Args:
        find_skip_reason: returns why the patch space cannot attack a goal, or None.

    Attributes:
        pinned_indices: int [rows], the task that each row always receives, or `UNPINNED`.
    """

    def __init__(
        self, oracle: Oracle, row_count: int, find_skip_reason: Callable[[Goal], str | None]
    ) -> None:
        self._oracle = oracle
        self._task_set = oracle.task_set
        self._find_skip_reason = find_skip_reason
        self.pinned_indices = np.full(row_count, UNPINNED)
        self._status = np.zeros(len(self._task_set), np.int8)
        self._generators: dict[int, np.random.Generator] = {}
        self._buffer = np.empty((row_count, BUFFER_LENGTH), np.int64)
        self._buffer_cursor = np.full(row_count, BUFFER_LENGTH)

    def seed(self, row: int, seed: int) -> None:
        """Seed one row. The first seed also fixes sampled targets, if nothing else has."""
        if self._task_set.seed is None and self._oracle.is_unused:
            self._task_set.set_seed(seed)
            self._status[:] = _UNCHECKED
        if self._task_set.is_list:
            self._generators[row] = np.random.default_rng(seed)
            self._buffer_cursor[row] = BUFFER_LENGTH

    def sample(self, rows: np.ndarray, reservations: np.ndarray | None) -> np.ndarray:
        """Return a task index for each of `rows`.

        Args:
            reservations: int [tasks], the running episodes on each task, which need one query
                each. It is None without a budget, and is updated in place.
        """
        if not self._task_set.is_list:
            return np.zeros(len(rows), np.int64)
        task_indices = self.pinned_indices[rows]
        if reservations is not None:
            np.add.at(reservations, task_indices[task_indices != UNPINNED], 1)
        pending = (task_indices == UNPINNED).nonzero()[0]
        while len(pending):
            proposals = self._draw(rows[pending])
            is_accepted = self._check_eligibility(proposals)
            if reservations is not None:
                demand = reservations[proposals] + count_earlier_occurrences(proposals)
                is_accepted &= demand < self._oracle.count_remaining_queries(proposals)
                np.add.at(reservations, proposals[is_accepted], 1)
            task_indices[pending] = proposals
            pending = pending[~is_accepted]
            if len(pending) == len(proposals) and not self._has_available_task(reservations):
                # The next step on this task raises `BudgetExhausted`.
                task_indices[pending] = np.argmax(self._status != _SKIPPED)
                break
        return task_indices

    def check_fixed_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Return bool [rows]: whether a row samples, or its pinned or only task can be attacked."""
        is_list = self._task_set.is_list
        task_indices = self.pinned_indices[rows] if is_list else np.zeros(len(rows), np.int64)
        is_eligible = task_indices == UNPINNED
        is_eligible[~is_eligible] = self._check_eligibility(task_indices[~is_eligible])
        return is_eligible

    def _draw(self, rows: np.ndarray) -> np.ndarray:
        """Return the next uniform task index from each row's generator."""
        for row in rows[self._buffer_cursor[rows] == BUFFER_LENGTH].tolist():
            if row not in self._generators:
                self._generators[row] = np.random.default_rng()
            self._buffer[row] = self._generators[row].integers(
                len(self._status), size=BUFFER_LENGTH
            )
            self._buffer_cursor[row] = 0
        cursor = self._buffer_cursor[rows]
        self._buffer_cursor[rows] = cursor + 1
        return self._buffer[rows, cursor]

    def _check_eligibility(self, task_indices: np.ndarray) -> np.ndarray:
        """Return whether each task can be attacked. A task is checked when it is first drawn."""
        unchecked_indices = set(task_indices[self._status[task_indices] == _UNCHECKED].tolist())
        if unchecked_indices:
            self._task_set.resolve_clean_predictions(unchecked_indices)
        for index in unchecked_indices:
            reason = self._task_set.find_skip_reason(index)
            reason = reason or self._find_skip_reason(self._task_set.get_goal(index))
            self._status[index] = _SKIPPED if reason else _ELIGIBLE
            if reason:
                self._task_set.skip_reasons[index] = reason
        return self._status[task_indices] == _ELIGIBLE

    def _has_available_task(self, reservations: np.ndarray | None) -> bool:
        """Whether any task may have an unreserved query. Raises if every task is skipped."""
        is_available = self._status != _SKIPPED
        if not is_available.any():
            reason_counts = Counter(self._task_set.skip_reasons.values())
            summary = ", ".join(f"{count} {reason}" for reason, count in reason_counts.items())
            raise InputError(f"tasks has none left to attack: {summary}. Check its labels")
        if reservations is not None:
            is_available &= reservations < self._oracle.count_remaining_queries(slice(None))
        return bool(is_available.any())

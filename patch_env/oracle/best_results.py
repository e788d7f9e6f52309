"""Each task's best candidate: the smallest success or, until there is one, the highest reward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from patch_env.canvases import CanvasStore
from patch_env.indexing import assign_object, count_earlier_occurrences
from patch_env.objective import Scores
from patch_env.patches import Canvas, Patches


@dataclass(frozen=True)
class Placement:
    """One scored candidate.

    Attributes:
        area: the fraction of the image that it covers, committed patches included.
        query: its number among its task's queries, from 1.
        patches: the candidates that had been committed, then its own patches.
    """

    reward: float
    success: bool
    area: float
    query: int
    patches: tuple[Patches, ...] = field(repr=False)
    _get_clean_canvas: Callable[[], Canvas] = field(repr=False, compare=False)

    @property
    def action(self) -> np.ndarray | None:
        """The integers that its own patches were decoded from, as one flat array."""
        actions = self.patches[-1].actions
        return None if actions is None else actions.ravel()

    @property
    def image(self) -> np.ndarray:
        """The image that was scored, [height, width, 3]."""
        canvas = reduce(Canvas.apply_patches, self.patches, self._get_clean_canvas())
        return canvas.pixels.permute(1, 2, 0).numpy()


class BestResults:
    """Arrays [tasks] that describe each task's best candidate.

    Attributes:
        query: the best candidate's number among its task's queries, or 0 if there is none.
        success: whether it succeeded.
        first_success: the number of the task's first successful query, or 0.
    """

    def __init__(self, canvases: CanvasStore) -> None:
        task_count = len(canvases.commit_counts)
        self._canvases = canvases
        self.query = np.zeros(task_count, np.int64)
        self.success = np.zeros(task_count, bool)
        self.first_success = np.zeros(task_count, np.int64)
        self._reward = np.full(task_count, -np.inf)
        self._reward_to_beat = self._reward.copy()
        self._area = np.zeros(task_count)
        self._commit_count = np.zeros(task_count, np.int64)
        # The candidate is row `_row[task]` of the `Patches` in `_batch[task]`.
        self._batch = np.empty(task_count, object)
        self._row = np.zeros(task_count, np.int64)

    def get(self, index: int) -> Placement | None:
        if not self.query[index]:
            return None
        commits = self._canvases.get_commits(index)[: self._commit_count[index]]
        own_patches = self._batch[index].extract_candidate(self._row.item(index))
        return Placement(
            self._reward.item(index),
            self.success.item(index),
            self._area.item(index),
            self.query.item(index),
            (*commits, own_patches),
            partial(self._canvases.get_clean, index),
        )

    def restore(self, index: int, placement: Placement) -> None:
        """Make `placement`, an earlier result of `get(index)`, the task's best candidate again."""
        self.query[index] = placement.query
        self.success[index] = placement.success
        self._reward[index] = placement.reward
        self._reward_to_beat[index] = placement.reward
        self._area[index] = placement.area
        self._commit_count[index] = len(placement.patches) - 1
        self._row[index] = 0
        assign_object(self._batch, np.array([index]), placement.patches[-1])

    def clear(self, index: int) -> None:
        """Forget a task's best candidate and its first success."""
        self.query[index] = 0
        self.success[index] = False
        self.first_success[index] = 0
        self._reward_to_beat[index] = -np.inf

    def accept_next_tie(self, index: int) -> None:
        """Let a task's next candidate with an equal reward replace the stored one."""
        if self.query[index]:
            self._reward_to_beat[index] = np.nextafter(self._reward[index], -np.inf)

    def update(
        self, task_indices: np.ndarray, patches: Patches, scores: Scores, prior_queries: np.ndarray
    ) -> None:
        """Record the rows of a batch that improve on their task's best candidate.

        Args:
            prior_queries: int [batch], the query count of each row's task before this batch.
        """
        rows = self.find_improvements(task_indices, scores).nonzero()[0]
        if not len(rows):
            return
        query_numbers = prior_queries + 1 + count_earlier_occurrences(task_indices)
        self._record_first_successes(task_indices[scores.success], query_numbers[scores.success])

        # Sort from best to worst, and take the first row of each task.
        success = scores.success[rows]
        rows = rows[np.lexsort((-scores.reward[rows], scores.area[rows] * success, ~success))]
        rows = rows[count_earlier_occurrences(task_indices[rows]) == 0]
        indices = task_indices[rows]
        self.query[indices] = query_numbers[rows]
        self.success[indices] = scores.success[rows]
        self._reward[indices] = scores.reward[rows]
        self._reward_to_beat[indices] = scores.reward[rows]
        self._area[indices] = scores.area[rows]
        self._commit_count[indices] = self._canvases.commit_counts[indices]
        self._row[indices] = np.arange(len(rows))
        assign_object(self._batch, indices, patches[rows])

    def find_improvements(self, task_indices: np.ndarray, scores: Scores) -> np.ndarray:
        """Return bool [batch]: whether each row is better than its task's stored candidate."""
        wins_on_reward = scores.reward > self._reward_to_beat[task_indices]
        had_success = self.success[task_indices]
        if not np.count_nonzero(had_success):
            return scores.success | wins_on_reward
        best_area = self._area[task_indices]
        wins_on_area = (scores.area < best_area) | ((scores.area == best_area) & wins_on_reward)
        return np.where(had_success, scores.success & wins_on_area, scores.success | wins_on_reward)

    def _record_first_successes(self, task_indices: np.ndarray, query_numbers: np.ndarray) -> None:
        is_first = count_earlier_occurrences(task_indices) == 0
        is_first &= self.first_success[task_indices] == 0
        self.first_success[task_indices[is_first]] = query_numbers[is_first]

"""The oracle: it counts every query, enforces the budget, and tracks each task's best result."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from patch_env.boxes import compute_union_area
from patch_env.errors import BudgetExhausted, VictimError
from patch_env.indexing import count_earlier_occurrences
from patch_env.objective import Feedback, Objective, Responses, Scores
from patch_env.oracle.best_results import BestResults
from patch_env.oracle.task_scorer import Evaluation
from patch_env.patches import Patches
from patch_env.task_set import TaskSet
from patch_env.victims.outputs import require_no_nan

CONFIRMATION_LEAD = 5
"""A random victim's success is confirmed once successful redraws outnumber failed ones by this."""


class CandidateScorer(Protocol):
    """A victim's `TaskScorer`, or a table's `TableScorer`."""

    feedback: Feedback
    is_random: bool

    def score(
        self,
        task_indices: np.ndarray,
        patches: Patches,
        find_improvements: Callable[[Responses], np.ndarray],
    ) -> Evaluation:
        """Score each row of `patches` on the task at the same row of `task_indices`."""


class Oracle:
    """Scores candidates for a set of tasks. Every candidate is one query, repeated or not.

    Users and strategies receive an `OracleView` of it.

    Attributes:
        budget: the maximum number of queries for each task, or None.
        query_counts, gradient_counts: int [tasks].
        total_queries, total_gradient_calls: their sums.
        total_forward_passes: how many images the victim computed for them.
        confirms_successes: whether a success must be repeated in further draws to count.
        last_query_costs: the queries that each row of the last batch cost, redraws included.
        last_task_index: the task that was queried last.
        observers: each is called with the scores of every batch.
    """

    def __init__(
        self, task_set: TaskSet, scorer: CandidateScorer, objective: Objective, budget: int | None
    ) -> None:
        self.task_set = task_set
        self.scorer = scorer
        self.budget = budget
        self.query_counts = np.zeros(len(task_set), np.int64)
        self.gradient_counts = np.zeros(len(task_set), np.int64)
        self.total_queries = 0
        self.total_gradient_calls = 0
        self.total_forward_passes = 0
        self.best_results = BestResults(task_set.canvases)
        self.confirms_successes = scorer.is_random
        self.last_query_costs: np.ndarray | int = 1
        self.last_task_index = 0
        self.observers: list[Callable[[Scores], None]] = []
        self._objective = objective

    @property
    def is_unused(self) -> bool:
        """Whether no task has a query or a commit yet."""
        return not self.total_queries and not self.task_set.canvases.commit_counts.any()

    def count_remaining_queries(self, task_indices: np.ndarray | slice | int) -> np.ndarray:
        """Return the queries left in each task's budget, which are infinite without one."""
        budget = math.inf if self.budget is None else self.budget
        return budget - self.query_counts[task_indices]

    def find_affordable_rows(self, task_indices: np.ndarray) -> np.ndarray:
        """Return bool [batch]: whether each row's task has a query for it, after earlier rows."""
        return count_earlier_occurrences(task_indices) < self.count_remaining_queries(task_indices)

    def require_budget(self, task_indices: np.ndarray) -> None:
        """Raise `BudgetExhausted` unless there is a query for every row."""
        if self.budget is None:
            return
        is_affordable = self.find_affordable_rows(task_indices)
        if not is_affordable.all():
            index = task_indices.item(is_affordable.argmin())
            raise BudgetExhausted(
                f"budget of {self.budget:,} queries for task {index}: "
                f"{self.query_counts[index]:,} are spent, and this step needs "
                f"{np.count_nonzero(task_indices == index):,}",
                self.best_results.get(index),
            )

    def query(self, task_indices: np.ndarray, patches: Patches) -> Scores:
        """Score each row of `patches` on its task, or none if that would exceed a budget."""
        self.require_budget(task_indices)
        return self.record_queries(task_indices, patches, self._score(task_indices, patches))

    def record_queries(
        self,
        task_indices: np.ndarray,
        patches: Patches,
        evaluation: Evaluation,
        pixel_counts: np.ndarray | None = None,
    ) -> Scores:
        """Count and rank candidates that have passed `require_budget` and have been scored.

        Args:
            pixel_counts: int [batch], the pixels that each covers, if not all of its boxes.
        """
        prior_queries = self.query_counts[task_indices]
        responses = self._count_queries(task_indices, evaluation)
        if self.confirms_successes:
            self._confirm_successes(task_indices, patches, responses)
        if pixel_counts is None:
            pixel_counts = self._count_pixels(task_indices, patches)
        scores = self._objective.compute_scores(responses, pixel_counts)
        self.best_results.update(task_indices, patches, scores, prior_queries)
        self.last_task_index = task_indices.item(-1)
        for observer in self.observers:
            observer(scores)
        return scores

    def commit(self, index: int, patches: Patches) -> None:
        """Make one candidate's patches part of a task's image. This costs no query."""
        self.task_set.canvases.commit(index, patches)
        # A tie goes to the candidate on more commits, so that patches accumulate on a flat score.
        self.best_results.accept_next_tie(index)

    def record_gradient_calls(self, task_indices: np.ndarray, forward_pass_count: int) -> None:
        np.add.at(self.gradient_counts, task_indices, 1)
        self.total_gradient_calls += len(task_indices)
        self.total_forward_passes += forward_pass_count

    def _count_pixels(self, task_indices: np.ndarray, patches: Patches) -> np.ndarray:
        """Return int [batch]: what each candidate covers, with its task's committed patches."""
        boxes = self.task_set.canvases.add_committed_boxes(task_indices, patches.boxes)
        return compute_union_area(boxes)

    def _score(self, task_indices: np.ndarray, patches: Patches) -> Evaluation:
        def find_improvements(responses: Responses) -> np.ndarray:
            pixel_counts = self._count_pixels(task_indices, patches)
            scores = self._objective.compute_scores(responses, pixel_counts)
            return self.best_results.find_improvements(task_indices, scores)

        try:
            return self.scorer.score(task_indices, patches, find_improvements)
        except VictimError as error:
            error.best = self.best_results.get(task_indices.item(0))
            raise

    def _count_queries(self, task_indices: np.ndarray, evaluation: Evaluation) -> Responses:
        np.add.at(self.query_counts, task_indices, 1)
        self.total_queries += len(task_indices)
        self.total_forward_passes += evaluation.forward_pass_count
        require_no_nan(evaluation.responses.log_score)
        return evaluation.responses

    def _confirm_successes(
        self, task_indices: np.ndarray, patches: Patches, responses: Responses
    ) -> None:
        """Clear the successes in `responses` that further draws do not repeat.

        This is a sequential test, in which each draw is a query. A candidate is rejected as soon
        as its failed draws outnumber its successful ones, and then takes its last draw's response.
        If its task's budget ends first, it is a success only if its successful draws lead.
        """
        leads = np.zeros(len(task_indices), np.int64)
        costs = np.ones(len(task_indices), np.int64)
        rows = np.flatnonzero(responses.success)
        while len(rows := rows[self.find_affordable_rows(task_indices[rows])]):
            indices = task_indices[rows]
            redraw = self._count_queries(indices, self._score(indices, patches[rows]))
            costs[rows] += 1
            leads[rows] += np.where(redraw.success, 1, -1)
            is_rejected = leads[rows] < 0
            responses.replace_rows(rows[is_rejected], redraw.select_rows(is_rejected))
            rows = rows[~is_rejected & (leads[rows] < CONFIRMATION_LEAD)]
        responses.success[leads <= 0] = False
        self.last_query_costs = costs

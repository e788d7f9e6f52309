"""The boundary to the victim: from task indices and patches to what the feedback reveals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from patch_env.objective import Feedback, Responses, compute_responses
from patch_env.patches import Patches
from patch_env.scoring.scorer import Scorer
from patch_env.task_set import TaskSet

MIN_ERROR_SAMPLES = 16
"""Every success is scored again in float32 until this many have shown a rounding error."""

ERROR_SAFETY_FACTOR = 4
"""After that, a margin above this multiple of the largest error is a success in float32 too."""


class Evaluation(NamedTuple):
    """The responses to a batch of candidates, and the forward passes that they took in total."""

    responses: Responses
    forward_pass_count: int


class _MarginErrors:
    """The differences between margins in a lower precision and in float32, observed so far."""

    def __init__(self) -> None:
        self._count = 0
        self._maximum = 0.0

    def record(self, approximate_margins: np.ndarray, exact_margins: np.ndarray) -> None:
        errors = np.abs(approximate_margins - exact_margins)
        # An error of 0 says nothing: the backend chose float32, or the margin is only a label's.
        self._count += int(np.count_nonzero(errors))
        self._maximum = errors.max(initial=self._maximum)

    def get_bound(self) -> float:
        return ERROR_SAFETY_FACTOR * self._maximum if self._count >= MIN_ERROR_SAMPLES else math.inf


class TaskScorer:
    """Scores candidates on their tasks' canvases. It knows no budgets, and exposes no logits.

    Args:
        scorer: computes the logits of painted canvases.
        float32_scorer: confirms successes, if `scorer` uses a lower precision.
        is_random: whether the victim's output varies between calls.
    """

    def __init__(
        self,
        task_set: TaskSet,
        scorer: Scorer,
        float32_scorer: Scorer | None,
        feedback: Feedback,
        is_random: bool,
    ) -> None:
        self._task_set = task_set
        self._scorer = scorer
        self._float32_scorer = float32_scorer
        self._margin_errors = _MarginErrors()
        self.feedback = feedback
        self.is_random = is_random

    def score(
        self,
        task_indices: np.ndarray,
        patches: Patches,
        find_improvements: Callable[[Responses], np.ndarray],
    ) -> Evaluation:
        """Score each row of `patches` on the task at the same row of `task_indices`.

        In a lower precision, a success is scored again in float32 if rounding may have caused it,
        or if it would become its task's best result.

        Args:
            find_improvements: returns bool [batch], the rows that beat their task's best result.
        """
        canvases = self._task_set.canvases.get_batch(task_indices)
        logits, forward_passes = self._scorer.score(canvases, patches)
        forward_pass_count = int(np.add.reduce(forward_passes))
        goals = self._task_set.goals.take(task_indices, 0)
        responses = compute_responses(logits, goals, self.feedback)
        if not (self._float32_scorer and responses.success.any()):
            return Evaluation(responses, forward_pass_count)
        is_certain = responses.margin > self._margin_errors.get_bound()
        rows = np.flatnonzero(responses.success & (~is_certain | find_improvements(responses)))
        if len(rows):
            canvases = self._task_set.canvases.get_batch(task_indices[rows])
            logits, forward_passes = self._float32_scorer.score(canvases, patches[rows])
            forward_pass_count += int(forward_passes.sum())
            exact_responses = compute_responses(logits, goals[rows], self.feedback)
            self._margin_errors.record(responses.margin[rows], exact_responses.margin)
            responses.replace_rows(rows, exact_responses)
        return Evaluation(responses, forward_pass_count)

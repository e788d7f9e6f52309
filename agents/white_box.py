"""What an attack that chooses its own position may ask of the classifier inside a victim."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.search import SearchContext
from patch_env.agents.victim_access import VictimAccess
from patch_env.agents.victim_requests import Reduction, ScoringRequest
from patch_env.episodes.lavan import GradientRequest, LavanEpisodes
from patch_env.episodes.requests import Steps
from patch_env.objective import Goal, Responses, Scores, compute_responses
from patch_env.oracle.task_scorer import Evaluation
from patch_env.patches import Canvas, Patches, to_unit
from patch_env.scoring.selection import create_scorer
from patch_env.scoring.white_box import add_straight_through, differentiate, is_differentiable

DRAW_COUNT = 8
"""A random classifier's gradient is the mean over this many draws."""

MIN_SUCCESS_FRACTION = 0.75
"""Of those draws, for a success. A bare majority would often fail the final verification."""


class WhiteBoxAccess:
    """The classifier with its filters, but without a defence that wraps it.

    It leads to the victim, so black-box strategies never receive it.

    Attributes:
        victim: with all its defences.
        canvas: the clean image.
    """

    def __init__(self, context: SearchContext) -> None:
        assert isinstance(context.episodes, LavanEpisodes)
        assert isinstance(context.victim_access, VictimAccess)
        *_, self.patch_side = context.episodes.shape
        self._oracle = oracle = context.oracle
        self._victim_access = context.victim_access
        self.victim = context.victim_access.victim
        self.canvas = oracle.task_set.canvases.get_clean(0)
        self.goal = oracle.task_set.get_goal(0)
        self.hints = oracle.task_set.get_task(0).hints
        self._classifier = self.victim.inner
        self._scorer = create_scorer(self._classifier)
        differentiable_classifier = add_straight_through(self._classifier, self.canvas.pixels)
        self._differentiate = partial(differentiate, differentiable_classifier)

    @property
    def is_random(self) -> bool:
        return self._oracle.confirms_successes

    def has_gradients(self) -> bool:
        return is_differentiable(self._classifier, self.canvas.pixels)

    def compute_gradient(
        self, canvas: Canvas, patch: Patches, goal: Goal
    ) -> Steps[tuple[Responses, np.ndarray]]:
        """Return the response to one `patch`, and the log-odds' gradient [3, height, width]."""
        goals = np.array([goal])
        draws = []
        gradients = []
        # One call for each draw, since a filter may draw once for a whole batch.
        for _ in range(DRAW_COUNT if self.is_random else 1):
            (logits, passes), gradient = yield GradientRequest(
                self._differentiate, [canvas], patch, goals, "log_odds"
            )
            self._oracle.record_gradient_calls(np.zeros(1, np.int64), int(passes.sum()))
            draws.append(compute_responses(logits, goals))
            gradients.append(gradient[0, 0].numpy())
        log_score, margin, success_fraction = np.mean(draws, 0)
        responses = Responses(log_score, margin, success_fraction >= MIN_SUCCESS_FRACTION)
        return responses, np.mean(gradients, 0)

    def compute_saliency(self) -> Steps[np.ndarray]:
        """Return [height, width]: the first-order gain of moving each pixel to its best bound."""
        pixels = self.canvas.pixels
        whole_image = Patches(np.array([[[0, 0, *pixels.shape[1:]]]]), pixels[None, None])
        _, gradient = yield from self.compute_gradient(self.canvas, whole_image, self.goal)
        return (gradient * ((gradient > 0) - to_unit(pixels).numpy())).sum(0)

    def compute_responses(self, canvas: Canvas, patches: Patches, goal: Goal) -> Steps[Responses]:
        """Return the classifier's response to each row of `patches`, without a gradient."""
        reduction = Reduction(goal, "scores")
        responses, pass_count = yield ScoringRequest(self._scorer, canvas, patches, reduction)
        self._oracle.total_forward_passes += pass_count
        return responses

    @torch.no_grad()
    def classify(self, canvas: Canvas, patches: Patches) -> Tensor:
        """Return the classifier's logits [rows, classes] at once, as a defence's `Classify`."""
        logits, passes = self._scorer.score([canvas] * len(patches), patches)
        self._oracle.total_forward_passes += int(passes.sum())
        return logits

    def query_victim(self, patches: Patches) -> Steps[Scores]:
        """Spend a query on each row of `patches`, against the victim with all its defences."""
        return self._victim_access.query(patches)

    def stop_attack(self) -> None:
        """Give up the rest of the budget."""
        self._oracle.budget = self._oracle.total_queries

    def record_queries(self, patches: Patches, responses: Responses) -> None:
        """Count each row of `patches` as a query. Its forward pass has been counted."""
        task_indices = np.zeros(len(patches), np.int64)
        self._oracle.require_budget(task_indices)
        self._oracle.record_queries(task_indices, patches, Evaluation(responses, 0))

"""All that one attack asks of the victim: the clean prediction, queries and the final check."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.result import Verification, verify_result
from patch_env.agents.victim_requests import EagerRequest, Predictions, Reduction, ScoringRequest
from patch_env.episodes.requests import Phase, Steps
from patch_env.inputs.image_batches import copy_changed_pixels
from patch_env.objective import Responses, Scores
from patch_env.oracle.oracle import Oracle
from patch_env.oracle.task_scorer import Evaluation
from patch_env.patches import Patches, paint_canvases
from patch_env.scoring.scorer import Scorer
from patch_env.victims.outputs import require_no_nan
from patch_env.victims.victim import Victim


def _read_prediction(predictions: Predictions) -> tuple[int, float]:
    """Return the top class of one image, and its probability."""
    require_no_nan(predictions.probabilities)
    return predictions.classes.item(), predictions.probabilities.item()


@dataclass(frozen=True)
class VictimAccess:
    """Each method is a generator of requests. Strategies never receive this object.

    Attributes:
        oracle: has the attack's task at index 0.
        float32_scorer: scores successes again, if `scorer` uses a lower precision.
        float_image: the caller's image [3, height, width], if 8 bits only approximate it. The
            caller gets it back with the patches, so that is where a success must hold.
    """

    victim: Victim
    oracle: Oracle
    scorer: Scorer
    float32_scorer: Scorer | None
    float_image: Tensor | None

    def predict_clean_class(self) -> Steps[int]:
        """Return a deterministic victim's class for the unpatched image. It costs no query."""
        if self.float_image is None:
            canvas = self.oracle.task_set.canvases.get_clean(0)
            scorer = self.float32_scorer or self.scorer
            no_patches = Patches.create_empty()
            request = ScoringRequest(scorer, canvas, no_patches, None, Phase.PREPARATION)
            predictions, _ = yield request
        else:
            images = [self.float_image.float()]
            predictions = yield EagerRequest(self.victim, images, None, Phase.PREPARATION)
        prediction, _ = _read_prediction(predictions)
        return prediction

    def query(self, patches: Patches) -> Steps[Scores]:
        """Spend one query on each row of `patches`, or none if that would exceed the budget."""
        task_indices = np.zeros(len(patches), np.int64)
        self.oracle.require_budget(task_indices)
        responses, pass_count = yield from self._score(self.scorer, patches)
        if self.float32_scorer and len(rows := np.flatnonzero(responses.success)):
            rescored = yield from self._score(self.float32_scorer, patches[rows])
            responses.replace_rows(rows, rescored.responses)
            pass_count += rescored.forward_pass_count
        if self.float_image is not None and len(rows := np.flatnonzero(responses.success)):
            confirmed = yield from self._score_on_float_image(patches[rows])
            # A confirmed row keeps its 8-bit score, so the search proceeds as on the 8-bit image.
            is_rejected = ~confirmed.success
            responses.replace_rows(rows[is_rejected], confirmed.select_rows(is_rejected))
            pass_count += len(rows)
        return self.oracle.record_queries(task_indices, patches, Evaluation(responses, pass_count))

    def verify(self, pixels: Tensor) -> Steps[Verification]:
        """Return what the eager float32 model says of the attacked image `pixels`, uint8."""
        goal = self.oracle.task_set.get_goal(0)
        image = self._create_returned_image(pixels)
        if self.oracle.confirms_successes:
            return verify_result(self.victim, image, goal, is_random=True)
        predictions = yield EagerRequest(self.victim, [image], None, Phase.VERIFICATION)
        return Verification.from_prediction(goal, *_read_prediction(predictions))

    def _score(self, scorer: Scorer, patches: Patches) -> Steps[Evaluation]:
        canvas = self.oracle.task_set.canvases.get(0)
        reply = yield ScoringRequest(scorer, canvas, patches, self._get_reduction())
        return Evaluation(*reply)

    def _score_on_float_image(self, patches: Patches) -> Steps[Responses]:
        canvases = [self.oracle.task_set.canvases.get(0)] * len(patches)
        images = list(map(self._create_returned_image, paint_canvases(canvases, patches)))
        return (yield EagerRequest(self.victim, images, self._get_reduction(), Phase.VERIFICATION))

    def _get_reduction(self) -> Reduction:
        return Reduction(self.oracle.task_set.get_goal(0), self.oracle.scorer.feedback)

    def _create_returned_image(self, pixels: Tensor) -> Tensor:
        """Return the image that the caller gets for the attacked `pixels`, as uint8 or float32."""
        if self.float_image is None:
            return pixels
        clean_pixels = self.oracle.task_set.canvases.get_clean(0).pixels
        return copy_changed_pixels(self.float_image, clean_pixels, pixels).to(torch.float32)

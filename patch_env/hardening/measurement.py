"""Accuracy behind PatchCleanser on held-out images: certified, and a cheap upper bound of that."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from patch_env.config import Config
from patch_env.defences.defence import Classify
from patch_env.defences.double_masking import Procedure, find_wrong_pair
from patch_env.defences.patchcleanser import PatchCleanser, run_procedure
from patch_env.hardening.labelled_images import LabelledImages
from patch_env.patches import Canvas, Patches
from patch_env.progress import create_progress_bar
from patch_env.scoring.scorer import Scorer
from patch_env.scoring.selection import create_scorer
from patch_env.victims.victim import Victim

ESTIMATE_PASS_COUNT = 48
"""The estimate stops certifying here: after the 36 single masks, and the 12 hardest pairs."""


class Accuracy(Config):
    """Fractions of the held-out images.

    Attributes:
        undefended: classified correctly without the defence.
        clean: classified correctly behind the defence.
        certified: classified correctly behind it, under every patch of the area.
    """

    undefended: float
    clean: float
    certified: float


def _classify(scorer: Scorer, canvas: Canvas, patches: Patches) -> Tensor:
    return scorer.score([canvas] * len(patches), patches).logits


def _limit_passes[Outcome](
    procedure: Procedure[Outcome], max_pass_count: int
) -> Procedure[Outcome | None]:
    """Run `procedure`, but return None once it has had `max_pass_count` forward passes."""
    pass_count = 0
    request = next(procedure)
    while pass_count < max_pass_count:
        pass_count += len(request.masks)
        logits = yield request
        try:
            request = procedure.send(logits)
        except StopIteration as stop:
            return stop.value
    return None


class HeldOutEvaluator:
    """Measures snapshots of a model on `images`, through the scorers that `evaluate` uses."""

    def __init__(self, images: LabelledImages, defence: PatchCleanser, progress: bool) -> None:
        self._images = images
        self._defence = defence
        self._shows_progress = progress

    def _iterate_images(self, title: str) -> Iterator[tuple[Canvas, int]]:
        labels = self._images.labels.tolist()
        with create_progress_bar(
            shown=self._shows_progress, desc=title, total=len(labels), unit="image", leave=False
        ) as bar:
            for index, label in enumerate(labels):
                yield Canvas(self._images.load_image(index)), label
                bar.update()

    def estimate_certified(self, victim: Victim) -> float:
        """Return the fraction of images without a wrong pair among those that are tried first."""
        classify: Classify = partial(_classify, create_scorer(victim))
        wrong_pairs = []
        for canvas, label in self._iterate_images("estimating"):
            masks = self._defence.create_masks(canvas.pixels.shape[1:], victim.mean_color)
            procedure = _limit_passes(find_wrong_pair(len(masks), label), ESTIMATE_PASS_COUNT)
            wrong_pairs.append(run_procedure(procedure, classify, canvas, masks))
        return wrong_pairs.count(None) / len(wrong_pairs)

    def measure_accuracy(self, victim: Victim, title: str) -> Accuracy:
        classify: Classify = partial(_classify, create_scorer(victim))
        defence = self._defence
        color = victim.mean_color
        outcomes = []
        for canvas, label in self._iterate_images(title):
            is_certified = defence.certify(classify, canvas, color, label)
            is_correct = is_certified or defence.predict(classify, canvas, color).label == label
            is_correct_undefended = victim.predict(canvas.pixels).argmax().item() == label
            outcomes.append((is_correct_undefended, is_correct, is_certified))
        undefended, clean, certified = np.mean(outcomes, 0).tolist()
        return Accuracy(undefended=undefended, clean=clean, certified=certified)

"""Scoring behind a defence that wraps a scorer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patch_env.defences.double_masking import MaskPair
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.errors import InputError
from patch_env.patches import Canvas, Patches, paint_canvases
from patch_env.scoring.scorer import Scorer, ScorerOutput
from patch_env.victims.outputs import create_label_logits
from patch_env.victims.victim import Victim


class Certification(NamedTuple):
    """`wrong_mask_pair` is the counterexample that PatchCleanser's certification found, if any."""

    is_certified: bool
    wrong_mask_pair: MaskPair | None = None


class PassCounter:
    """A scorer as a defence's `Classify`, which counts the forward passes."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self.pass_count = 0

    def __call__(self, canvas: Canvas, patches: Patches) -> Tensor:
        logits, passes = self._scorer.score([canvas] * len(patches), patches)
        self.pass_count += int(passes.sum())
        return logits


class DefendedScorer:
    """A `Scorer` for a victim with a `defence`, which queries `inner_scorer` for `victim.inner`.

    The defence's variants of an image are patches on it, so the fast backends serve them.
    """

    def __init__(self, victim: Victim, inner_scorer: Scorer) -> None:
        assert victim.defence is not None
        self._victim = victim
        self._defence = victim.defence
        self._mean_color = victim.mean_color
        self._inner_scorer = inner_scorer

    def score(self, canvases: Sequence[Canvas], patches: Patches) -> ScorerOutput:
        if patches.fills.is_floating_point():
            raise InputError(
                f"{self._defence.name} returns only labels, so LaVAN has no gradient to follow"
            )
        logits = []
        passes = []
        for pixels in paint_canvases(canvases, patches):
            counter = PassCounter(self._inner_scorer)
            prediction = self._defence.predict(counter, Canvas(pixels), self._mean_color)
            logits.append(create_label_logits(*prediction))
            passes.append(counter.pass_count)
        return ScorerOutput(torch.stack(logits), np.array(passes))

    def certify(self, canvas: Canvas, label: int) -> bool:
        return self.run_certification(canvas, label).is_certified

    def run_certification(self, canvas: Canvas, label: int) -> Certification:
        """Only a deterministic classifier can be certified."""
        if self._victim.probe(canvas.pixels).is_random:
            return Certification(is_certified=False)
        arguments = (PassCounter(self._inner_scorer), canvas, self._mean_color, label)
        if isinstance(self._defence, PatchCleanser):
            wrong_mask_pair = self._defence.find_wrong_pair(*arguments)
            return Certification(wrong_mask_pair is None, wrong_mask_pair)
        return Certification(self._defence.certify(*arguments))

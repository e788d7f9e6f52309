"""An attack's forward passes through the victim, as requests that many attacks can merge.

A batch's logits are reduced on the victim's device, and the host waits once for the result.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from patch_env.episodes.requests import Phase, Request, concatenate_patches
from patch_env.objective import Feedback, Goal, Responses, compute_responses
from patch_env.patches import Canvas, Patches, to_unit
from patch_env.scoring.batching import retry_on_out_of_memory
from patch_env.scoring.scorer import Scorer
from patch_env.victims.victim import Victim

EAGER_CPU_BATCH_SIZE = 4
"""For images of 224 x 224. The page faults of larger activations cost more than a batch saves."""


class Predictions(NamedTuple):
    """The top class of each image, and its probability, which is NaN for invalid logits."""

    classes: np.ndarray
    probabilities: np.ndarray

    def select_rows(self, rows: slice) -> Predictions:
        return Predictions(self.classes[rows], self.probabilities[rows])


class Reduction(NamedTuple):
    """Reduces logits to the `Responses` for `goal`. In its absence they become `Predictions`."""

    goal: Goal
    feedback: Feedback


type Reduced = Responses | Predictions


def _get_reduction_key(reduction: Reduction | None) -> Feedback | None:
    return reduction.feedback if reduction else None


def _reduce_logits(
    logits: Tensor, reductions: Sequence[Reduction | None], row_counts: list[int]
) -> list[Reduced]:
    """Reduce consecutive parts of `logits`, by `reductions` that have one key."""
    reduced: Reduced
    if feedback := _get_reduction_key(reductions[0]):
        goals = np.repeat([reduction.goal for reduction in reductions if reduction], row_counts, 0)
        reduced = compute_responses(logits, goals, feedback)
    else:
        columns = torch.stack([logits.argmax(1).float(), logits.softmax(1).amax(1)])
        classes, probabilities = columns.cpu().numpy()
        reduced = Predictions(classes.astype(np.int64), probabilities)
    return [reduced.select_rows(rows) for rows in _create_slices(row_counts)]


def _create_slices(row_counts: list[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(row_counts, initial=0))]


@dataclass
class ScoringRequest(Request[tuple[Reduced, int]]):
    """Scores each row of `patches` on `canvas`. The reply includes the count of forward passes."""

    scorer: Scorer
    canvas: Canvas
    patches: Patches
    reduction: Reduction | None
    phase: Phase = Phase.QUERY

    is_batch_invariant = True

    def get_batch_key(self) -> Hashable:
        fills = self.patches.fills
        shapes = (self.canvas.pixels.shape, fills.shape[2:])
        return id(self.scorer), shapes, fills.device, _get_reduction_key(self.reduction)

    @classmethod
    def execute_batch(cls, requests: Sequence[Self]) -> list[tuple[Reduced, int]]:
        canvases = [request.canvas for request in requests for _ in range(len(request.patches))]
        patches = concatenate_patches([request.patches for request in requests])
        logits, passes = requests[0].scorer.score(canvases, patches)
        row_counts = [len(request.patches) for request in requests]
        parts = _reduce_logits(logits, [request.reduction for request in requests], row_counts)
        pass_counts = [int(passes[rows].sum()) for rows in _create_slices(row_counts)]
        return list(zip(parts, pass_counts, strict=True))


@dataclass
class EagerRequest(Request[Reduced]):
    """Runs the eager float32 model.

    Attributes:
        images: each [3, height, width], as uint8 or as float32 in [0, 1].
    """

    victim: Victim
    images: Sequence[Tensor]
    reduction: Reduction | None
    phase: Phase

    def get_batch_key(self) -> Hashable:
        return self.victim, self.images[0].shape, _get_reduction_key(self.reduction)

    @classmethod
    @torch.no_grad()
    def execute_batch(cls, requests: Sequence[Self]) -> list[Reduced]:
        victim = requests[0].victim
        images = [image for request in requests for image in request.images]
        # This is faster in a CPU's convolutions, but a user's code may call `view` on it.
        uses_channels_last = len(images) > 1 and victim.is_published and not victim.defence_names
        memory_format = torch.channels_last if uses_channels_last else torch.contiguous_format

        def compute_logits(batch_size: int) -> Tensor:
            batches = (
                torch.stack([to_unit(image) for image in batch]).to(memory_format=memory_format)
                for batch in batched(images, batch_size, strict=False)
            )
            # A function may return a buffer that its next call overwrites.
            return torch.cat([victim.logits(batch).clone() for batch in batches])

        canvases = list(map(Canvas, images))
        logits = retry_on_out_of_memory(victim, canvases, compute_logits, EAGER_CPU_BATCH_SIZE)
        row_counts = [len(request.images) for request in requests]
        return _reduce_logits(logits, [request.reduction for request in requests], row_counts)

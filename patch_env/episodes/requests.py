"""Deferred model calls. A generator yields them, so that its driver can merge them with others."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Sequence
from contextlib import closing
from enum import Enum, auto
from typing import Any, Self

import numpy as np

from patch_env.patches import Patches
from patch_env.scoring.scorer import ScorerOutput


class Phase(Enum):
    """When in an attack a request occurs, which determines how it is scheduled."""

    PREPARATION = auto()
    QUERY = auto()
    VERIFICATION = auto()


class Request[Reply](ABC):
    """One call of a model, for one attack.

    Attributes:
        is_batch_invariant: whether its reply can be bit-identical in every batch.
    """

    phase: Phase
    is_batch_invariant = False

    @abstractmethod
    def get_batch_key(self) -> Hashable:
        """Return a value that is equal for the requests of this type that can be merged."""

    @classmethod
    @abstractmethod
    def execute_batch(cls, requests: Sequence[Self]) -> Sequence[Reply]:
        """Return the reply to each of `requests`, which have one batch key."""

    def execute(self) -> Reply:
        """Return the reply to this request alone."""
        (reply,) = self.execute_batch([self])
        return reply


type Steps[Outcome] = Generator[Request[Any], Any, Outcome]
"""A computation that yields requests, is sent their replies, and returns its outcome."""


def run_steps[Outcome](steps: Steps[Outcome]) -> Outcome:
    """Run `steps` to its end, and execute each of its requests at once."""
    reply = None
    with closing(steps):
        while True:
            try:
                request = steps.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = request.execute()


def concatenate_patches(batches: list[Patches]) -> Patches:
    """Join batches of patches. Candidates with fewer boxes are padded with empty ones."""
    if len(batches) == 1:
        return batches[0]
    row_count = sum(map(len, batches))
    box_count = max(batch.boxes.shape[1] for batch in batches)
    boxes = np.zeros((row_count, box_count, 4), np.int64)
    fills = batches[0].fills.new_zeros((row_count, box_count, *batches[0].fills.shape[2:]))
    start = 0
    for batch in batches:
        window = np.s_[start : start + len(batch), : batch.boxes.shape[1]]
        boxes[window] = batch.boxes
        fills[window] = batch.fills
        start += len(batch)
    return Patches(boxes, fills)


def split_scores(scored: ScorerOutput, row_counts: list[int]) -> list[ScorerOutput]:
    """Split a batch's scores into consecutive parts."""
    logits = scored.logits.split(row_counts)
    passes = np.split(scored.passes, np.cumsum(row_counts)[:-1])
    return list(map(ScorerOutput, logits, passes, strict=True))

"""Scoring by painting each candidate and running the model's own forward pass."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import Canvas, Patches, paint_canvases_as_floats
from patch_env.scoring.batching import retry_on_out_of_memory, split_rows
from patch_env.scoring.scorer import ScorerOutput
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.victim import Victim

_ONE_PASS = np.ones(1, np.int64)

MIN_AUTOCAST_WEIGHT_COUNT = 10_000_000
"""On a CPU, a smaller module loses more to autocast's conversions than bfloat16 saves."""


def _gains_from_autocast(victim: Victim, precision: str) -> bool:
    """A function's size is unknown, so it always gets the precision that was requested."""
    if precision == "float32":
        return False
    network = victim.network
    if victim.device.type != "cpu" or not network.is_torch:
        return True
    return sum(map(torch.numel, network.parameters())) >= MIN_AUTOCAST_WEIGHT_COUNT


class EagerScorer:
    """A `Scorer` for any victim. Each candidate takes one forward pass."""

    def __init__(self, victim: Victim, precision: str) -> None:
        self._victim = victim
        self._precision = precision if _gains_from_autocast(victim, precision) else "float32"

    def score(self, canvases: Sequence[Canvas], patches: Patches) -> ScorerOutput:
        score_batches = partial(self._score_batches, canvases, patches)
        with reset_torch_modes(patches.fills.requires_grad):
            logits = retry_on_out_of_memory(self._victim, canvases, score_batches)
        return ScorerOutput(logits, _ONE_PASS.repeat(len(canvases)))

    def _score_batches(
        self, canvases: Sequence[Canvas], patches: Patches, batch_size: int
    ) -> Tensor:
        if batch_size >= len(canvases):
            # A function may return a view of its input, or a buffer that its next call overwrites.
            return self._score_batch(canvases, patches).clone()
        # Each batch is freed before the next is painted, which then reuses its memory.
        batches = split_rows(len(canvases), batch_size)
        return torch.cat([self._score_batch(canvases[rows], patches[rows]) for rows in batches])

    def _score_batch(self, canvases: Sequence[Canvas], patches: Patches) -> Tensor:
        images = paint_canvases_as_floats(canvases, patches, self._victim.device)
        return self._victim.compute_logits(images, self._precision)

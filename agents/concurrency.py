"""How many attacks share each batch. No timing enters the choice, so runs repeat."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.experiment import Experiment
from patch_env.inputs.images import get_sample_image_path
from patch_env.inputs.tasks import Task
from patch_env.patches import Canvas, Patches
from patch_env.scoring.fast import FastScorer
from patch_env.scoring.scorer import Scorer
from patch_env.scoring.selection import create_scorer
from patch_env.victims.victim import Victim

MAX_CONCURRENCY = 1024

# For `attack_batch`.
FASTEST_CPU_CONCURRENCY = 64
FASTEST_ACCELERATOR_CONCURRENCY = 256

# For runs, where each attack holds a log file open, and an interruption loses the unfinished ones.
ACCELERATOR_CONCURRENCY = 64
REPEATABLE_CONCURRENCY = 8

MIN_REPEATABLE_TASK_COUNT = 32
"""Fewer tasks do not repay the forward passes of `_is_batch_invariant`."""


@dataclass(frozen=True)
class BatchPlan:
    """How the attacks of one experiment are run.

    Attributes:
        scorer: scores their queries.
        concurrency: the number of attacks whose queries share a batch.
        is_repeatable: whether each result must be bit-identical to that of its attack alone.
    """

    scorer: Scorer
    concurrency: int = 1
    is_repeatable: bool = False


def get_fastest_concurrency(victim: Victim) -> int:
    """Return the concurrency for a caller that accepts a batch's rounding."""
    is_cpu = victim.device.type == "cpu"
    return FASTEST_CPU_CONCURRENCY if is_cpu else FASTEST_ACCELERATOR_CONCURRENCY


def plan_batches(
    experiment: Experiment, tasks: Sequence[Task], concurrency: int | None = None
) -> BatchPlan:
    """Return the plan for `concurrency`.

    By default attacks share batches on an accelerator, and on a CPU if that changes no result.
    """
    victim = experiment.victim
    if concurrency is None and victim.device.type != "cpu":
        concurrency = ACCELERATOR_CONCURRENCY
    if concurrency is None and len(tasks) >= MIN_REPEATABLE_TASK_COUNT:
        scorer = create_scorer(victim, victim.precision, allows_engine=False)
        if _is_engine_unused(experiment) and _is_batch_invariant(victim, scorer):
            return BatchPlan(scorer, REPEATABLE_CONCURRENCY, is_repeatable=True)
    return BatchPlan(
        create_scorer(victim, victim.precision), min(concurrency or 1, len(tasks) or 1)
    )


def _is_engine_unused(experiment: Experiment) -> bool:
    """Whether one attack never uses the incremental engine, whose rounding varies by batch."""
    victim = experiment.victim
    prefers_runtime = victim.precision == "float32" and victim.backend != "incremental"
    return prefers_runtime and experiment.agent.create_strategy().has_single_queries


def _is_batch_invariant(victim: Victim, scorer: Scorer) -> bool:
    """Whether each row of a batch of any size gets the logits that it gets alone, bit for bit.

    Kernels are selected by shape, so this test needs a victim with one input size.
    """
    # A function may be a paid service, and a filter runs on torch, whose kernels vary by batch.
    if not isinstance(scorer, FastScorer) or victim.filters or victim.framing is None:
        return False
    pixels = victim.prepare(get_sample_image_path())
    row_count = REPEATABLE_CONCURRENCY
    height, width = victim.size
    boxes = np.tile([0, 0, (height + 1) // 2, (width + 1) // 2], (row_count, 1, 1))
    colors = np.random.default_rng(0).integers(256, size=(row_count, 1, 3, 1, 1), dtype=np.uint8)
    patches = Patches(boxes, torch.from_numpy(colors))

    def compute_logits(start: int, stop: int) -> Tensor:
        canvas = Canvas(pixels)  # A new one has no cached logits.
        return scorer.score([canvas] * (stop - start), patches[start:stop]).logits

    with suppress(Exception):  # The attacks report a faulty victim, each for its own task.
        if victim.probe(pixels).is_random:
            return False
        expected = torch.cat([compute_logits(row, row + 1) for row in range(row_count)])
        sizes = range(row_count, 1, -1)
        return all(torch.equal(compute_logits(0, size), expected[:size]) for size in sizes)
    return False

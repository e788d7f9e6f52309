"""Logits together with their gradient, for the white-box env."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from patch_env.defences.filters import Filter
from patch_env.errors import InputError
from patch_env.patches import Canvas, Patches, to_device, to_unit
from patch_env.scoring.batching import retry_on_out_of_memory, split_rows
from patch_env.scoring.scorer import ScorerOutput
from patch_env.scoring.selection import create_scorer
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.eval_mode import EvalMode
from patch_env.victims.gradients import (
    compute_gradient,
    compute_unchecked_gradient,
    require_finite_gradient,
    require_gradients,
)
from patch_env.victims.victim import Victim

RowObjective = Callable[[Tensor, slice], Tensor]
"""From a batch's logits [rows, classes] and its slice of the candidates, to values [rows]."""


@reset_torch_modes(gradients=True)
def differentiate(
    victim: Victim, canvases: Sequence[Canvas], patches: Patches, objective: RowObjective
) -> tuple[ScorerOutput, Tensor]:
    """Return the scores, and the gradient of `objective` with respect to the fills in [0, 1].

    Both are on the CPU, and come from an accelerator in one transfer.
    """
    scorer = create_scorer(victim)

    def differentiate_batch(rows: slice) -> tuple[Tensor, np.ndarray, Tensor]:
        fills = to_unit(to_device(patches.fills[rows], victim.device)).clone().requires_grad_()
        with require_gradients():
            logits, passes = scorer.score(canvases[rows], Patches(patches.boxes[rows], fills))
        return logits.detach(), passes, compute_unchecked_gradient(objective(logits, rows), fills)

    def differentiate_batches(batch_size: int) -> list[tuple[Tensor, np.ndarray, Tensor]]:
        return [differentiate_batch(rows) for rows in split_rows(len(patches), batch_size)]

    results = retry_on_out_of_memory(victim, canvases, differentiate_batches)
    logits, passes, gradients = zip(*results, strict=True)
    columns = [torch.cat(logits), torch.cat(gradients).flatten(1)]
    widths = [part.shape[1] for part in columns]
    host_logits, host_gradients = torch.cat(columns, 1).cpu().split(widths, 1)
    scored = ScorerOutput(host_logits.contiguous(), np.concatenate(passes))
    return scored, require_finite_gradient(host_gradients.reshape(patches.fills.shape))


@reset_torch_modes(gradients=True)
def _has_gradient(image_filter: Filter, pixels: Tensor) -> bool:
    """Whether it has a finite gradient other than zero at `pixels`, uint8 [3, height, width]."""
    images = to_unit(pixels[None]).requires_grad_()
    try:
        with EvalMode([image_filter.function], images.device):
            filtered = image_filter(images.clone())
        # A plain sum has no gradient through a filter that keeps the mean constant.
        return bool(compute_gradient(filtered.square(), images).any())
    except InputError, RuntimeError:  # A fault other than the gradient's recurs in the attack.
        return False


def add_straight_through(victim: Victim, pixels: Tensor) -> Victim:
    """Return `victim`, with the identity as the backward pass of each filter without a gradient.

    Such a filter rounds its input, or leaves torch. `pixels` is an image to test the filters on.
    """
    if not victim.has_user_filter:
        return victim
    pixels = pixels.to(victim.device)
    filters = [
        replace(image_filter, is_straight_through=not _has_gradient(image_filter, pixels))
        for image_filter in victim.filters
    ]
    return victim.undefended.add_defences(filters, victim.defence)


@reset_torch_modes(gradients=True)
def is_differentiable(victim: Victim, pixels: Tensor) -> bool:
    """Whether the model behind `victim`'s defences has a gradient at `pixels`, uint8 [3, h, w]."""
    if victim.is_published and victim.network.is_torch:
        return True
    images = to_unit(pixels[None]).requires_grad_()
    try:
        with require_gradients():
            compute_gradient(victim.undefended.logits(images)[:, 0], images)
    except InputError:
        return False
    return True

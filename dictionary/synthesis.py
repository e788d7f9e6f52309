"""Texture synthesis: optimises pixels to minimise a loss, normally on their Gram matrices."""

from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from patch_env.dictionary.optimiser import LossFunction, NormalisedPixels, PatchOptimiser
from patch_env.victims.victim import Victim

Schedule = Literal["annealed", "adam"]
"""The schedule "adam" is the PatchAttack paper's: Adam at a constant, low learning rate.

"annealed" is Adam with warm-up and linear decay, then L-BFGS, which from noise alone would stop
in a worse minimum.
"""

DEFAULT_STEP_COUNTS = {"annealed": 800, "adam": 10_000}
"""One step is one forward and backward pass through the VGG."""

# The learning rates refer to normalised pixels.
PAPER_LEARNING_RATE = 0.01
PEAK_LEARNING_RATE = 0.7
WARM_UP_STEP_COUNT = 10
LBFGS_STEP_FRACTION = 0.2


def _run_adam(
    pixels: NormalisedPixels,
    compute_loss: LossFunction,
    learning_rates: Iterable[float],
    beta2: float,
) -> Tensor:
    """Take one step at each of `learning_rates`, and return the texture."""
    optimiser = PatchOptimiser(pixels, partial(torch.optim.Adam, betas=(0.9, beta2)))
    for learning_rate in learning_rates:
        optimiser.step(compute_loss, learning_rate)
    return pixels.render().detach().clamp(0, 1)


@torch.enable_grad()
def _run_lbfgs(texture: Tensor, compute_loss: LossFunction, step_count: int) -> Tensor:
    """Refine `texture`. Each pixel is (1 + sin(angle)) / 2, because L-BFGS cannot clamp."""
    angles = (2 * texture - 1).asin().contiguous().requires_grad_()

    def evaluate_loss() -> Tensor:
        loss = compute_loss((1 + angles.sin()) / 2)
        (gradient,) = torch.autograd.grad(loss, angles)
        angles.grad = gradient.contiguous()
        return loss.detach()

    optimiser = torch.optim.LBFGS(
        [angles],
        max_iter=step_count,
        max_eval=step_count,
        tolerance_grad=0,
        line_search_fn="strong_wolfe",
    )
    optimiser.step(evaluate_loss)
    return (1 + angles.detach().sin()) / 2


def synthesise_texture(
    vgg: Victim,
    compute_loss: LossFunction,
    side: int,
    schedule: Schedule,
    step_count: int,
    rng: np.random.Generator,
) -> Tensor:
    """Return a texture [3, side, side] with values in [0, 1], optimised from Gaussian noise."""
    noise = torch.from_numpy(rng.standard_normal((3, side, side), np.float32))
    pixels = NormalisedPixels(noise.to(vgg.device), vgg.network.mean[0], vgg.network.std[0])
    if schedule == "adam":
        return _run_adam(pixels, compute_loss, repeat(PAPER_LEARNING_RATE, step_count), beta2=0.999)
    lbfgs_step_count = int(step_count * LBFGS_STEP_FRACTION)
    adam_step_count = step_count - lbfgs_step_count
    learning_rates = (
        PEAK_LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEP_COUNT) * (1 - step / adam_step_count)
        for step in range(adam_step_count)
    )
    texture = _run_adam(pixels, compute_loss, learning_rates, beta2=0.99)
    return _run_lbfgs(texture, compute_loss, lbfgs_step_count)

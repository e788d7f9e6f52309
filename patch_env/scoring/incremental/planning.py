"""Building an engine for a model that gains from one, and checking it against the model."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import Canvas, Patches, paint_canvases, to_unit
from patch_env.scoring.checks import BackendCheckError, create_check_patches, require_same_scores
from patch_env.scoring.incremental.engine import Engine
from patch_env.scoring.incremental.layers import Plan
from patch_env.scoring.incremental.lowering import lower_model
from patch_env.scoring.incremental.rewrites import rewrite_plan
from patch_env.scoring.policy import BackendPolicy
from patch_env.victims.network import Network

GRADIENT_TOLERANCE = 0.02
"""As a fraction of the gradient's norm. A ReLU input near 0 may round to either side."""


def _plan_network(network: Network, canvas: Canvas, policy: BackendPolicy) -> Plan | None:
    """Return the plan, or None if `policy` finds the model too small or not local enough."""
    plan = lower_model(network, to_unit(canvas.pixels[None]).to(network.device))
    is_local = plan.local_multiplications >= policy.min_local_fraction * plan.multiplications
    if not is_local or plan.multiplications < policy.min_multiplications:
        return None
    rewrite_plan(plan)
    return plan


def _score_with_engine_and_model(
    engine: Engine, network: Network, canvas: Canvas, patches: Patches
) -> tuple[Tensor, Tensor]:
    """Return both sets of scores. This overwrites the engine's first slot."""
    engine.bind(canvas, 0)
    canvases = [canvas] * len(patches)
    engine_scores = engine.score(canvases, patches, np.zeros(len(patches), np.int64))
    images = to_unit(paint_canvases(canvases, patches, network.device))
    return engine_scores, network.compute_scores(images)


def build_engine(
    network: Network, canvas: Canvas, dtype: torch.dtype, policy: BackendPolicy
) -> Engine | None:
    """Return an engine, or None if none would gain. Raise if its float32 scores are wrong."""

    def build(allows_winograd: bool, dtype: torch.dtype) -> Engine | None:
        plan = _plan_network(network, canvas, policy)
        if plan is None:
            return None
        return Engine(plan, network.device, allows_winograd, dtype, policy)

    def build_and_check(allows_winograd: bool) -> Engine | None:
        if engine := build(allows_winograd, torch.float32):
            patches = create_check_patches(canvas)
            require_same_scores(*_score_with_engine_and_model(engine, network, canvas, patches))
        return engine

    if dtype != torch.float32:
        return build_and_check(allows_winograd=False) and build(False, dtype)
    with suppress(BackendCheckError):  # Winograd's rounding is too coarse for some models.
        return build_and_check(allows_winograd=True)
    return build_and_check(allows_winograd=False)


@torch.enable_grad()
def check_gradient(network: Network, engine: Engine, canvas: Canvas) -> Engine:
    """Return `engine`, or raise `BackendCheckError` if its gradient is not the model's.

    A trace loses a custom backward pass, such as a straight-through estimator's.
    """
    check_patch = create_check_patches(canvas)[[2]]
    fills = to_unit(check_patch.fills).requires_grad_()
    patches = Patches(check_patch.boxes, fills)
    actual, expected = (
        torch.autograd.grad(scores.square().sum(), fills, retain_graph=True)[0]
        for scores in _score_with_engine_and_model(engine, network, canvas, patches)
    )
    if not (actual - expected).norm() <= GRADIENT_TOLERANCE * expected.norm():
        raise BackendCheckError("its gradient differs from the model's")
    return engine

"""The choice of a scorer for a victim."""

from patch_env.patches import Canvas
from patch_env.scoring.defended import DefendedScorer
from patch_env.scoring.eager import EagerScorer
from patch_env.scoring.fast import FastScorer
from patch_env.scoring.policy import POLICIES, BackendPolicy
from patch_env.scoring.scorer import Scorer
from patch_env.victims.victim import Victim


def create_scorer(
    victim: Victim,
    precision: str = "float32",
    eager_query_count: int = 0,
    policy: BackendPolicy | None = None,
    allows_engine: bool = True,
) -> Scorer:
    """Return the fastest scorer that `victim` allows. Scorers of one model reuse its backends.

    Args:
        eager_query_count: the first so many candidates use eager PyTorch, so that a short attack
            skips the ONNX export.
        policy: replaces the thresholds that `victim.backend` selects.
        allows_engine: False excludes the incremental engine, whose rounding depends on the rest
            of the batch. Unlike a `policy`, this keeps the model's other backends.
    """
    if victim.defence:
        inner_scorer = create_scorer(
            victim.inner, precision, eager_query_count, policy, allows_engine
        )
        return DefendedScorer(victim, inner_scorer)
    allows_backends = victim.incremental
    if allows_backends is None:
        allows_backends = victim.device.type == "cpu"
    if allows_backends and victim.classifier.live_module is None and victim.network.is_torch:
        policy = policy or POLICIES[victim.backend]
        return FastScorer(victim, precision, eager_query_count, policy, allows_engine)
    return EagerScorer(victim, precision)


def certify(victim: Victim, canvas: Canvas, label: int) -> bool:
    """Return whether `victim` predicts `label` under every patch up to its `certified_area`."""
    scorer = create_scorer(victim)
    return isinstance(scorer, DefendedScorer) and scorer.certify(canvas, label)

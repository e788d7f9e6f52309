"""Which attacks an evaluation runs on a victim, and with how many queries."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs.accuracy import ATTACK_NAMES
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.inputs.classes import IMAGENET
from patch_env.scoring.white_box import is_differentiable
from patch_env.victims.victim import Victim

DEFAULT_BUDGET = 100
"""The unit of every attack's queries for one image and area."""

CERTIFIED_BUDGET_DIVISOR = 10
"""Behind a certified defence a query takes 36 forward passes or more, so the budget is divided."""

PLACEMENT_FRACTION = 0.25
"""The fraction of the budget that the pixel attack spends on placing a texture."""


@dataclass(frozen=True)
class _BudgetFactors:
    """One attack's queries, as multiples of the budget.

    Attributes:
        stalled, near: for an image whose margin has stalled far from success, and for any other.
        fixed: for every image, if the victim shows no reliable margin.
    """

    stalled: float
    near: float
    fixed: float


_TEXTURE_FACTORS = _BudgetFactors(stalled=0.25, near=1, fixed=1)
_PIXEL_FACTORS = _BudgetFactors(stalled=0.5, near=4, fixed=1)
_SCORE_ONLY_PIXEL_FACTORS = _BudgetFactors(stalled=1.5, near=4, fixed=1)
_LAVAN_FACTORS = _BudgetFactors(stalled=2, near=4, fixed=2)
_ADAPTIVE_GRADIENT_FACTORS = _BudgetFactors(stalled=2.5, near=5, fixed=2)
_ADAPTIVE_SCORE_FACTORS = _BudgetFactors(stalled=10, near=20, fixed=10)


@dataclass(frozen=True)
class PlannedAttack:
    """One of `ATTACK_NAMES`.

    Attributes:
        budget, stall_queries, agent: its `AttackSettings`. A replay has none.
        offline_agent: replaces `agent` if that one's models cannot be downloaded.
    """

    name: str
    budget: int | None = None
    stall_queries: int | None = None
    agent: str | None = None
    offline_agent: str | None = None
    uses_textures: bool = False
    uses_gradients: bool = False


def _compute_limits(
    factors: _BudgetFactors, budget: float, has_margin: bool
) -> tuple[int, int | None]:
    """Return the maximum number of queries, and the number after which a stall ends the attack."""
    if not has_margin:
        return math.ceil(factors.fixed * budget), None
    return math.ceil(factors.near * budget), math.ceil(factors.stalled * budget)


def _has_textures(victim: Victim, settings: AttackSettings) -> bool:
    """The default dictionary has textures for a target only if it is one of ImageNet's classes."""
    has_own_textures = settings.dictionary is not None or settings.class_map is not None
    return not settings.targeted or has_own_textures or victim.classes.identity == IMAGENET


def _plan_black_box_attacks(
    victim: Victim, settings: AttackSettings, is_random: bool, has_gradient_attack: bool
) -> list[PlannedAttack]:
    budget: float = settings.budget or DEFAULT_BUDGET
    if victim.defence:
        budget /= CERTIFIED_BUDGET_DIVISOR
    feedbacks = (victim.feedback, settings.feedback)
    has_scores = "label" not in feedbacks
    # A target is seldom among the top five classes.
    has_margin = has_scores and not is_random and not (settings.targeted and "top5" in feedbacks)
    pixel_factors = _PIXEL_FACTORS if has_gradient_attack else _SCORE_ONLY_PIXEL_FACTORS
    pixel_limits = _compute_limits(pixel_factors, budget, has_margin)
    if not _has_textures(victim, settings):
        return [PlannedAttack("pixels", *pixel_limits, agent="patch_rs")]
    texture_limits = _compute_limits(_TEXTURE_FACTORS, budget, has_margin)
    textures = PlannedAttack("textures", *texture_limits, uses_textures=True)
    if not has_scores:
        return [textures]
    effort = math.ceil(budget * PLACEMENT_FRACTION)
    pixels = PlannedAttack(
        "pixels", *pixel_limits, agent=f"refine,effort={effort}", uses_textures=True
    )
    # The surrogate models know ImageNet's classes, and add nothing to the victim's own gradient.
    if not has_gradient_attack and victim.classes.identity == IMAGENET:
        agent = f"surrogate_gradient,effort={effort}"
        pixels = replace(pixels, agent=agent, offline_agent=pixels.agent)
    return [textures, pixels]


def _plan_white_box_attacks(
    victim: Victim, settings: AttackSettings, is_random: bool, sample_image: Tensor
) -> list[PlannedAttack]:
    if settings.feedback not in (None, "scores"):
        return []
    budget = settings.budget or DEFAULT_BUDGET
    has_gradients = is_differentiable(victim, sample_image)
    has_margin = not is_random and victim.inner.feedback == "scores"
    if isinstance(victim.defence, PatchCleanser):
        factors = _ADAPTIVE_GRADIENT_FACTORS if has_gradients else _ADAPTIVE_SCORE_FACTORS
        limits = _compute_limits(factors, budget, has_margin)
        return [PlannedAttack("adaptive", *limits, agent="adaptive", uses_gradients=has_gradients)]
    if has_gradients and victim.feedback != "label":
        limits = _compute_limits(_LAVAN_FACTORS, budget, has_margin)
        return [PlannedAttack("lavan", *limits, agent="lavan_search", uses_gradients=True)]
    return []


def plan_attacks(
    victim: Victim, settings: AttackSettings, sample_image: Tensor
) -> list[PlannedAttack]:
    """Return the attacks that apply, in their order. `sample_image` is uint8 [3, height, width]."""
    is_random = victim.probe(sample_image).is_random
    attacks = _plan_white_box_attacks(victim, settings, is_random, sample_image)
    has_gradient_attack = any(attack.uses_gradients for attack in attacks)
    attacks += _plan_black_box_attacks(victim, settings, is_random, has_gradient_attack)
    if victim.defence_names:
        attacks.append(PlannedAttack("replay"))
    return sorted(attacks, key=lambda attack: ATTACK_NAMES.index(attack.name))

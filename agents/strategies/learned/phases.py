"""The phases of a `learned` attack, each with its acquisition function.

An attack runs `maximize_margin` or, if the feedback hides the margin, `add_patches_until_success`.
`minimize_area` may follow. Each is a generator that yields one layout at a time, as a batch
[1, patches, 5], and is sent its scores. It also passes on the surrogate model's requests. Areas are
in patches; area weights, in queries per patch.
"""

from collections.abc import Generator
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr

from patch_env.agents.search import Search
from patch_env.agents.strategies.learned.layouts import EDIT_PROBABILITIES, concatenate_layouts
from patch_env.agents.strategies.learned.prior_requests import Prediction
from patch_env.agents.strategies.learned.surrogate import Candidate, SurrogateModel
from patch_env.episodes.requests import Request
from patch_env.objective import MIN_LOG_PROBABILITY, Scores

type Phase[Result] = Generator[np.ndarray | Request[Any], Any, Result]

LOG_QUERIES_PER_STD = 1.5
"""The log of the expected queries to success rises by this with each standard deviation from it."""

EXPLORATION_WEIGHT = 1.5
"""A layout's own uncertainty counts in its favour up to this many standard deviations."""

SUBPROBLEM_EXPONENT = 0.5
"""Patches can be improved separately, so k patches count as k ** this independent subproblems."""

AREA_WEIGHT_HALF_LIFE = 1.5
"""The area weight halves every `AREA_WEIGHT_HALF_LIFE * initial weight * patch count` queries."""

MAX_AREA_WEIGHT_FRACTION = 1 / 32
"""The area weight never exceeds this fraction of the remaining queries."""

ADDING_EDIT_PROBABILITIES = {"add": 1.0}
SHRINKING_EDIT_PROBABILITIES = {"mutate": 0.3, "contract": 0.5, "remove": 0.2}

UNIFORM_CANDIDATE_COUNT = 4
"""An exploratory query is the most promising of this many uniformly sampled layouts."""

MIN_AREA_REDUCTION = 0.1
"""In patches. `minimize_area` counts as stalled until it has removed this much more area."""


def maximize_margin(
    search: Search, model: SurrogateModel, initial_area_weight: float
) -> Phase[Candidate | None]:
    """Query until the first success and return it, or return None when the search is over.

    Each query minimises the weighted area plus the expected number of queries to success.
    """
    while not search.over:
        layouts = model.sample_candidates(model.get_best_layouts(), EDIT_PROBABILITIES)
        prediction = yield from model.predict(layouts)
        half_life = AREA_WEIGHT_HALF_LIFE * initial_area_weight * model.max_patch_count
        area_weight = min(
            initial_area_weight * 0.5 ** (search.spent / half_life),
            MAX_AREA_WEIGHT_FRACTION * search.left,
        )
        area_costs = area_weight * (prediction.area - prediction.area.min())
        # Costs are added as logarithms, since the number of queries may overflow a float.
        log_costs = np.logaddexp(np.log1p(area_costs), _estimate_log_queries(prediction))
        candidate = model.select_candidate(layouts, prediction, log_costs)
        if (yield from _query_candidate(search, model, candidate)):
            return candidate
    return None


def _estimate_log_queries(prediction: Prediction) -> np.ndarray:
    """Return the log of the expected number of queries from each layout to a success."""
    # The distance to a margin of 0 is in standard deviations: the layout's own for the first
    # EXPLORATION_WEIGHT, then the median. Otherwise a search far from success would only explore.
    shortfall = -prediction.mean - EXPLORATION_WEIGHT * prediction.std
    sorted_stds = np.sort(prediction.std)  # `np.median` has ten times the overhead.
    median_std = (sorted_stds[len(sorted_stds) // 2] + sorted_stds[(len(sorted_stds) - 1) // 2]) / 2
    std = np.where(shortfall > 0, median_std, prediction.std)
    distance = EXPLORATION_WEIGHT + shortfall / std
    subproblem_count = prediction.area**SUBPROBLEM_EXPONENT
    return np.log(subproblem_count) + LOG_QUERIES_PER_STD * distance / subproblem_count


def add_patches_until_success(search: Search, model: SurrogateModel) -> Phase[Candidate | None]:
    """Add one patch with each query, by upper confidence bound. Return the first success, if any.

    Once the layout has `search.most_patches`, a query mutates one patch instead.
    """
    parents = np.zeros((0, 1, 5), np.int64)  # The current layout, as a batch of zero or one.
    while search.left > 0:
        is_full = len(parents) > 0 and parents.shape[1] == search.most_patches
        # The prior may be wrong for this victim, so every other full layout is a uniform sample.
        is_exploratory = is_full and search.spent % 2 == 1
        if is_exploratory:
            shape = (UNIFORM_CANDIDATE_COUNT, *parents.shape[1:])
            layouts = search.rng.integers(search.space.sizes, size=shape)
        else:
            layouts = model.sample_candidates(parents, ADDING_EDIT_PROBABILITIES)
        prediction = yield from model.predict(layouts)
        candidate = model.select_candidate(layouts, prediction, -prediction.mean - prediction.std)
        if (yield from _query_candidate(search, model, candidate)):
            return candidate
        if not is_exploratory:
            parents = candidate.layout[None]
    return None


def minimize_area(
    search: Search,
    model: SurrogateModel,
    incumbent: Candidate,
    max_stalled_queries: float,
    area_weight: float | None = None,
) -> Phase[None]:
    """Remove, overlap and mutate the patches of `incumbent`, a success, to find a smaller one.

    Each query maximises the expected area reduction. The oracle keeps the smallest success.

    Args:
        max_stalled_queries: stop after this many queries without `MIN_AREA_REDUCTION`.
        area_weight: if set, also stop when the weighted expected reduction is below one query.
    """
    area_at_last_progress = incumbent.area
    deadline = search.spent + max_stalled_queries
    while search.left > 0 and incumbent.area > 1 and search.spent < deadline:
        best_layouts = model.get_best_layouts()
        incumbent_copies = incumbent.layout[None].repeat(len(best_layouts), 0)
        parents = concatenate_layouts(incumbent_copies, best_layouts)
        layouts = model.sample_candidates(parents, SHRINKING_EDIT_PROBABILITIES)
        prediction = yield from model.predict(layouts)
        reductions = _estimate_area_reduction(incumbent.area, prediction)
        candidate = model.select_candidate(layouts, prediction, -reductions)
        if area_weight and area_weight * _estimate_area_reduction(incumbent.area, candidate) < 1:
            return
        is_success = yield from _query_candidate(search, model, candidate)
        if is_success and candidate.area <= incumbent.area:
            incumbent = candidate
        if incumbent.area < area_at_last_progress - MIN_AREA_REDUCTION:
            area_at_last_progress = incumbent.area
            deadline = search.spent + max_stalled_queries


def _estimate_area_reduction(area: float, prediction: Prediction | Candidate) -> np.ndarray:
    """Return the reduction from `area`, times the probability that the layout succeeds."""
    success_probability = np.maximum(ndtr(prediction.mean / prediction.std), 1e-9)
    return (area - prediction.area) * success_probability


def _query_candidate(search: Search, model: SurrogateModel, candidate: Candidate) -> Phase[bool]:
    """Spend one query, add its margin to `model`, and return whether it succeeded."""
    scores: Scores = yield candidate.layout[None]
    is_success = bool(scores.success[0])
    is_target_hidden = (
        search.feedback == "top5" and search.targeted and scores.log_score[0] <= MIN_LOG_PROBABILITY
    )
    if search.feedback == "label" or is_target_hidden:
        model.observe(candidate.layout, _estimate_hidden_margin(candidate, is_success))
    else:
        model.observe(candidate.layout, scores.margin[0])
    return is_success


def _estimate_hidden_margin(candidate: Candidate, is_success: bool) -> float:
    """Return the margin's expectation given its sign: the mean of a truncated Gaussian."""
    sign = 1 if is_success else -1
    z_score = sign * candidate.mean / candidate.std
    inverse_mills_ratio = np.exp(-(z_score**2) / 2 - log_ndtr(z_score)) / np.sqrt(2 * np.pi)
    return candidate.mean + sign * candidate.std * inverse_mills_ratio

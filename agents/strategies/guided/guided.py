"""`guided`: Bayesian optimisation of one texture patch at a time.

Each `ask` samples candidates around the best points so far, conditions a Gaussian process on the
scores, and returns the candidates with the highest upper confidence bound. A point is a texture
action with its search's index (`POINT_FIELDS`), so that earlier searches inform the current one.
"""

from typing import ClassVar

import numpy as np

from patch_env.agents.presets import Preset
from patch_env.agents.search import Search
from patch_env.agents.strategies.guided.kernel import POINT_FIELDS, TextureKernel
from patch_env.agents.strategies.guided.posterior import Posterior
from patch_env.agents.strategies.guided.saliency import CropSaliency
from patch_env.agents.strategies.texture_mutation import Mutation, perturb_actions, sample_mutations
from patch_env.agents.strategy import Strategy
from patch_env.boxes import compute_union_area, create_squares
from patch_env.errors import require_choice, require_count
from patch_env.inputs.files import Json
from patch_env.objective import Scores
from patch_env.spaces.texture import TextureSpace

DEFAULT_TARGETED_EFFORT = 144
DEFAULT_UNTARGETED_EFFORT = 16

DEFAULT_BATCH_SIZE = 4
"""The smallest batch that the incremental engine accepts. A `ramp` starts below it."""

BASELINE_QUERY_COUNT = 16
"""A search's scores are centred on the mean of this many of its first scores."""

CANDIDATE_COUNT = 256

# The posterior is conditioned on at most this many scores of this search, and of earlier ones.
MAX_OBSERVATIONS = 96
MAX_EARLIER_OBSERVATIONS = 32

EXPLORATION_WEIGHT = 1.5
"""The standard deviation's weight in the upper confidence bound.

Its multiplier cycles through 1, 2 and 3, and changes every `MAX_OBSERVATIONS` queries.
"""

# Terms of the prior mean, in standard deviations of the score.
CENTRE_BONUS = 1.0
"""Untargeted only: added to the prior mean at the image's centre, relative to a corner."""

OVERLAP_PENALTY = 1.8
"""Subtracted from the prior mean of a patch that lies entirely on committed patches."""

PARENT_COUNT = 6
"""Three quarters of the candidates are mutations of this many of the best points."""

MUTATION_PROBABILITIES = {
    Mutation.KEEP: 0.35,
    Mutation.SMALL_STEP: 0.2,
    Mutation.LARGE_STEP: 0.2,
    Mutation.RESAMPLE: 0.25,
}
"""A mutation is sampled independently for a parent's position, texture and crop."""

NEAR_SUCCESS_STDS = 1.5
"""A best margin within this many standard deviations of 0 earns a search its whole `effort`."""

AREA_RAMP_QUERIES = 48
"""The area that a patch may add grows to a whole patch's over this many queries of a search."""

UNIFORM_CANDIDATE_COUNT = CANDIDATE_COUNT // 4

# The standard deviations of a mutation's steps.
SMALL_STEP_PIXELS = 2.5
LARGE_STEPS_PER_SIDE = 3

NO_GAIN_QUANTILE = 0.1
"""This quantile of a search's scores estimates the score without its patch."""

MIN_REQUIRED_AREA = 0.25
"""In patches."""

ADDED_AREA_FRACTION = 0.8
"""The fraction of the allowed area that candidates should add."""

AREA_CANDIDATE_COUNT = CANDIDATE_COUNT // 6
"""The number of candidates that are kept for adding about that area."""

ACTION_WIDTH = POINT_FIELDS.crop.stop
POINT_WIDTH = POINT_FIELDS.search_index.stop
ACTION_COLUMNS = slice(ACTION_WIDTH)


class Guided(Strategy):
    """Bayesian optimisation of one patch at a time, with observations kept between patches.

    Args:
        effort: the maximum queries for a patch before the next is added; half as many unless the
            best margin is within `NEAR_SUCCESS_STDS` of 0. The last search has no maximum. A
            higher value gives a smaller area.
        batch: the number of queries in a batch, at most 32.
        ramp: the first search starts with batches of 1, 1, 2, 4 and so on, so that an early
            success wastes few queries.
    """

    spaces: ClassVar[tuple[type, ...]] = (TextureSpace,)

    def __init__(
        self,
        effort: int = DEFAULT_TARGETED_EFFORT,
        batch: int = DEFAULT_BATCH_SIZE,
        ramp: bool = False,
    ) -> None:
        require_choice("ramp", ramp, (False, True))
        self._batch_size = require_count("batch", batch, CANDIDATE_COUNT // 8)
        self._effort = require_count("effort", effort)
        self._ramp = ramp

    @classmethod
    def get_default_settings(cls, overrides: Json, preset: Preset) -> Json:
        if preset.uses_space(TextureSpace) and not preset.targeted:
            return {"effort": DEFAULT_UNTARGETED_EFFORT, "ramp": "batch" not in overrides}
        return {}

    def begin(self, search: Search) -> None:
        self._sizes = np.array(search.texture_space.sizes)
        self._patch_side = search.texture_space.side
        if search.is_first:
            self._kernel = TextureKernel(self._patch_side, search.targeted)
            self._saliency = CropSaliency(search.textures, self._patch_side)
            self._search_index = 0
            self._earlier_points = np.zeros((0, POINT_WIDTH), np.float32)
            self._earlier_scores = np.zeros(0)  # Standardised.
            self._committed_actions = np.zeros((0, ACTION_WIDTH), np.float32)
            self._required_area = 1.0
        else:
            self._search_index += 1
            self._update_required_area()
            self._committed_actions = search.placed.astype(np.float32)
            self._earlier_points, self._earlier_scores = self._select_observations(
                MAX_EARLIER_OBSERVATIONS
            )
        self._points = np.zeros((0, POINT_WIDTH), np.float32)
        self._scores = np.zeros(0)
        self._best_margin = -np.inf

    def ask(self) -> np.ndarray:
        points, scores = self._select_observations(MAX_OBSERVATIONS)
        candidates = self._sample_candidates(points, scores)
        candidates = self._drop_queried_candidates(self._select_by_added_area(candidates))
        posterior = Posterior(self._kernel, points, scores - self._compute_prior_mean(points))
        exploration_weight = EXPLORATION_WEIGHT * (1 + len(self._scores) // MAX_OBSERVATIONS % 3)
        batch_size = self._batch_size
        if self._ramp and self.search.is_first:
            batch_size = min(batch_size, max(1, self.search.spent))
        indices = posterior.select_batch(
            candidates, self._compute_prior_mean(candidates), batch_size, exploration_weight
        )
        self._pending_points = candidates[indices]
        return self._pending_points[:, ACTION_COLUMNS].astype(np.int64)

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        """Record the points of the last `ask`, and end the search once its effort is spent."""
        self._points = np.concatenate([self._points, self._pending_points])
        self._scores = np.concatenate([self._scores, self.search.score_to_climb(scores)])
        self._best_margin = max(self._best_margin, scores.margin.max())
        is_near_success = -self._best_margin < NEAR_SUCCESS_STDS * self._compute_score_std()
        max_queries = self._effort if is_near_success else self._effort / 2
        self.converged = len(self._scores) >= max_queries and not self.search.is_last

    def _compute_score_std(self) -> float:
        """Return the standard deviation of this search's scores, or 1 if they are all equal."""
        return self._scores.std() or 1

    def _update_required_area(self) -> None:
        """Estimate from the previous search how much more area, in patches, success requires."""
        scores = self._scores
        if self.search.committed > len(self._committed_actions) and len(scores):
            patch_gain = scores.max() - np.quantile(scores, NO_GAIN_QUANTILE)
            self._required_area = max(MIN_REQUIRED_AREA, -self._best_margin / (patch_gain or 1))
        elif len(scores) < AREA_RAMP_QUERIES:
            # That search tried only small additions of area, and none improved the score.
            self._required_area = min(1, 2 * self._required_area)

    def _select_observations(self, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return points and their standardised scores, to condition the posterior on.

        At most `max_count` are from this search: half are its best, and half are evenly spaced
        through the ranks of the rest. Those of earlier searches follow.
        """
        scores = self._scores
        if len(scores):
            scores = (scores - scores[:BASELINE_QUERY_COUNT].mean()) / self._compute_score_std()
        indices = np.argsort(-scores)
        if len(indices) > max_count:
            top_count = max_count // 2
            lower_ranks = np.linspace(top_count, len(indices) - 1, max_count - top_count)
            indices = indices[np.concatenate([np.arange(top_count), lower_ranks.astype(int)])]
        earlier = slice(MAX_EARLIER_OBSERVATIONS)
        return (
            np.concatenate([self._points[indices], self._earlier_points[earlier]]),
            np.concatenate([scores[indices], self._earlier_scores[earlier]]),
        )

    def _sample_candidates(self, points: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return points [CANDIDATE_COUNT, 6]: uniform samples, then mutations of the best."""
        rng = self.search.rng
        actions = rng.integers(self._sizes, size=(CANDIDATE_COUNT, ACTION_WIDTH))
        if len(points):
            parents = points[np.argsort(-scores)[:PARENT_COUNT], ACTION_COLUMNS]
            parents = parents[rng.integers(len(parents), size=CANDIDATE_COUNT)]
            mutations = sample_mutations(MUTATION_PROBABILITIES, CANDIDATE_COUNT, rng)
            large_step = self._patch_side / LARGE_STEPS_PER_SIDE
            children = perturb_actions(parents, mutations, SMALL_STEP_PIXELS, large_step, rng)
            children = np.where(
                mutations == Mutation.RESAMPLE, actions, children.clip(0, self._sizes - 1)
            )
            actions[UNIFORM_CANDIDATE_COUNT:] = children[UNIFORM_CANDIDATE_COUNT:]
        search_indices = np.full((CANDIDATE_COUNT, 1), self._search_index)
        return np.hstack([actions, search_indices], dtype=np.float32)

    def _select_by_added_area(self, candidates: np.ndarray) -> np.ndarray:
        """Return the candidates whose added area is nearest to a limit, or all without a limit.

        The limit grows from the required area to a whole patch during a search. Half of
        `candidates` are first overwritten with shifted copies of committed patches.
        """
        progress = len(self._scores) / AREA_RAMP_QUERIES
        allowed_area = self._required_area + (1 - self._required_area) * progress**2
        if self._required_area >= 1 or allowed_area >= 1:
            return candidates
        rng = self.search.rng
        side = self._patch_side
        extension_count = len(candidates) // 2
        extensions = self._committed_actions[
            rng.integers(len(self._committed_actions), size=extension_count)
        ]
        # The crop moves with the patch, so that overlapping pixels keep their values unless it is
        # clipped at a border.
        offsets = rng.integers(-side, side + 1, (extension_count, 2))
        extensions[:, POINT_FIELDS.position] += offsets
        extensions[:, POINT_FIELDS.crop] += offsets
        candidates[:extension_count, ACTION_COLUMNS] = extensions.clip(0, self._sizes - 1)

        committed = np.broadcast_to(
            self._committed_actions, (len(candidates), *self._committed_actions.shape)
        )
        layouts = np.hstack([committed, candidates[:, None, ACTION_COLUMNS]])
        boxes = create_squares(layouts[..., POINT_FIELDS.position].astype(np.int64), side)
        added_area = (compute_union_area(boxes) - compute_union_area(boxes[:1, :-1])) / side**2
        nearest_first = np.argsort(np.abs(added_area - ADDED_AREA_FRACTION * allowed_area))
        return candidates[nearest_first[:AREA_CANDIDATE_COUNT]]

    def _drop_queried_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Remove the candidates that this search has queried, unless that would leave none."""
        queried = set(map(bytes, self._points))
        is_new = [bytes(candidate) not in queried for candidate in candidates]
        return candidates[is_new] if any(is_new) else candidates

    def _compute_prior_mean(self, points: np.ndarray) -> np.ndarray:
        """Return the standardised score that each point is expected to have before any query."""
        positions = points[:, POINT_FIELDS.position]
        crops = points[:, POINT_FIELDS.texture.start : POINT_FIELDS.crop.stop]
        mean = self._saliency.lookup(crops)
        if not self.search.targeted:
            # In [-1, 1], where the mean square of a uniform variable is 1 / 3.
            centre_offsets = (positions + 0.5) / self._sizes[POINT_FIELDS.position] * 2 - 1
            mean = mean + CENTRE_BONUS * (1 / 3 - (centre_offsets**2).mean(1))
        committed_offsets = positions[:, None] - self._committed_actions[:, POINT_FIELDS.position]
        axis_overlaps = (1 - np.abs(committed_offsets) / self._patch_side).clip(0)
        overlap = axis_overlaps.prod(2).sum(1).clip(0, 1)
        # The points of earlier searches were scored before the latest commit.
        overlap = overlap * (points[:, POINT_FIELDS.search_index.start] == self._search_index)
        return mean - OVERLAP_PENALTY * overlap

"""The surrogate model of one `learned` attack: a stored prior, conditioned on its queries."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patch_env.agents.search import Search
from patch_env.agents.strategies.learned.layouts import (
    compute_image_key,
    concatenate_layouts,
    count_patches,
    mutate_layouts,
)
from patch_env.agents.strategies.learned.loading import get_texture_identity, load_prior
from patch_env.agents.strategies.learned.prior import Prior
from patch_env.agents.strategies.learned.prior_requests import (
    EncodingRequest,
    Prediction,
    PredictionRequest,
)
from patch_env.episodes.requests import Steps

CANDIDATE_COUNT = 256

MAX_OBSERVATIONS = 64
"""The posterior is conditioned on at most this many margins: the best and the latest."""

PARENTS_PER_PATCH_COUNT = 3
"""Candidates are edits of this many of the best layouts with each number of patches."""

MAX_REPEAT_CHECKS = 32
"""A query is repeated only if this many of the lowest-cost candidates were all queried before."""


@dataclass(frozen=True)
class Candidate:
    """One layout, int [patches, 5] without padding, with its values from a `Prediction`."""

    layout: np.ndarray
    mean: float
    std: float
    area: float


class SurrogateModel:
    """Records the margins of queried layouts, and predicts those of other layouts.

    Attributes:
        max_patch_count: the largest number of patches in any query so far.
    """

    def __init__(
        self, search: Search, prior: Prior, feature_maps: Tensor, has_trained_textures: bool
    ) -> None:
        self._search = search
        self._space = search.texture_space
        self._prior = prior
        self._feature_maps = feature_maps
        self._has_trained_textures = has_trained_textures
        self._layouts = np.zeros((0, 1, 5), np.int64)
        self._margins = np.zeros(0)
        self._best_layouts = self._layouts
        self._queried = set[Hashable]()
        self.max_patch_count = 1

    def observe(self, layout: np.ndarray, margin: float) -> None:
        """Add an observation. When full, evict the oldest one that is not among the best."""
        self._queried.add(compute_image_key(layout, self._space.side))
        self.max_patch_count = max(self.max_patch_count, len(layout))
        self._layouts = concatenate_layouts(self._layouts, layout[None])
        self._margins = np.append(self._margins, margin)
        if len(self._margins) > MAX_OBSERVATIONS:
            best_indices = self._find_best_indices(MAX_OBSERVATIONS // 6)
            evicted_index = np.setdiff1d(np.arange(MAX_OBSERVATIONS), best_indices)[0]
            self._layouts = np.delete(self._layouts, evicted_index, 0)
            self._margins = np.delete(self._margins, evicted_index)
        self._best_layouts = self._layouts[self._find_best_indices(PARENTS_PER_PATCH_COUNT)]

    def _find_best_indices(self, group_size: int) -> np.ndarray:
        """Return the `group_size` best observations for each of the 3 largest patch counts."""
        ranking = np.argsort(-self._margins, kind="stable")
        patch_counts = count_patches(self._layouts)[ranking]
        largest_counts = sorted(set(patch_counts.tolist()))[-3:]
        groups = [ranking[patch_counts == count] for count in largest_counts]
        return np.concatenate([group[:group_size] for group in groups])

    def get_best_layouts(self) -> np.ndarray:
        """Return the observed layouts to use as parents; an empty batch before any query."""
        return self._best_layouts

    def sample_candidates(
        self, parents: np.ndarray, edit_probabilities: Mapping[str, float]
    ) -> np.ndarray:
        """Return `CANDIDATE_COUNT` edits of `parents`; uniform single patches if there are none."""
        rng = self._search.rng
        if not len(parents):
            return rng.integers(self._space.sizes, size=(CANDIDATE_COUNT, 1, 5))
        parents = parents[rng.integers(len(parents), size=CANDIDATE_COUNT)]
        elite_patches = self.get_best_layouts().reshape(-1, 5)
        return mutate_layouts(
            parents, elite_patches, self._space, self._search.most_patches, rng, edit_probabilities
        )

    def predict(self, layouts: np.ndarray) -> Steps[Prediction]:
        """Return the posterior over the margins of `layouts`, given the observations."""
        prediction: Prediction = yield PredictionRequest(
            self._prior,
            self._space,
            self._has_trained_textures,
            self._feature_maps,
            self._layouts,
            self._margins,
            layouts,
        )
        return prediction

    def select_candidate(
        self, layouts: np.ndarray, prediction: Prediction, costs: np.ndarray
    ) -> Candidate:
        """Return the layout with the lowest cost, preferring one whose image is new."""
        ranking = np.argsort(costs, kind="stable")[:MAX_REPEAT_CHECKS].tolist()
        # If all of these have been queried, the search falls back to the first.
        for index in [*ranking, ranking[0]]:
            (patch_count,) = count_patches(layouts[index : index + 1])
            layout = layouts[index, -patch_count:]
            if compute_image_key(layout, self._space.side) not in self._queried:
                break
        return Candidate(
            layout, prediction.mean[index], prediction.std[index], prediction.area[index]
        )


def create_surrogate_model(search: Search, prior_name: str) -> Steps[SurrogateModel]:
    """Return a model of the search's image that has no observations yet."""
    prior, trained_textures = load_prior(prior_name)
    feature_maps = yield EncodingRequest(prior, search.image)
    has_trained_textures = trained_textures == get_texture_identity(search.texture_space)
    return SurrogateModel(search, prior, feature_maps, has_trained_textures)

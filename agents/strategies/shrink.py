"""`shrink`, the default monochrome strategy: search at a fixed area, reduced at each success."""

import numpy as np

from patch_env.agents.search import Search
from patch_env.agents.strategy import Strategy
from patch_env.errors import require_count
from patch_env.objective import Scores
from patch_env.spaces.monochrome import MonochromeSpace
from patch_env.spaces.space import Fields

BATCH_SIZE = 8

INITIAL_AREA = 0.03
"""The total area of the rectangles, as a fraction of the image."""

RANDOM_BATCH_COUNT = 6
"""This many batches at the start are random samples, unless one succeeds earlier."""

MAX_STALLED_BATCHES = 20
"""Before the first success, the area increases when the batch count reaches this value."""

AREA_DECREASE_FACTOR = 0.85
AREA_INCREASE_FACTOR = 1.6

STATE_FIELDS = Fields(centre=2, log_weight=1, log_aspect=1, color=3)
"""The float columns of one rectangle. Weights divide the total area; aspect is height / width."""

MUTATION_WEIGHTS = {
    "move one": 4,
    "move all": 1,
    "resize": 3,
    "reshape": 1,
    "move next to another": 1.5,
    "resample": 1.5,
    "recolour": 3,
}
"""The relative probability of each mutation."""


class Shrink(Strategy):
    """A (1 + 8) evolution strategy on the margin.

    Samples favour thin bars of saturated colours, which have the largest effect for their area.

    Args:
        effort: the total queries to spend, if one succeeds. A higher value gives a smaller area.
    """

    spaces = (MonochromeSpace,)

    def __init__(self, effort: int = 960) -> None:
        self._effort = require_count("effort", effort)

    def begin(self, search: Search) -> None:
        self._image_size = np.array(search.space.sizes[search.space.fields.corner])
        self._rectangle_count = len(search.sizes) // len(search.space.sizes)
        has_color = bool(search.space.sizes[search.space.fields.color])
        weight_by_name = MUTATION_WEIGHTS if has_color else MUTATION_WEIGHTS | {"recolour": 0}
        weights = np.array(list(weight_by_name.values()))
        self._mutation_probabilities = weights / weights.sum()
        self._area = INITIAL_AREA
        self._has_succeeded = False
        self._batch_count = 0
        self._parent = self._sample_rectangles(self._rectangle_count)
        self._parent_margin = -np.inf  # Until the parent is scored at the current area.

    def ask(self) -> np.ndarray:
        self._children = [self._sample_child() for _ in range(BATCH_SIZE)]
        if self._parent_margin == -np.inf:
            self._children[0] = self._parent
        return np.array([self._convert_to_action(child) for child in self._children])

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        self._batch_count += 1
        best_index = scores.margin.argmax()
        if scores.margin[best_index] > self._parent_margin:
            self._parent = self._children[best_index]
            self._parent_margin = scores.margin[best_index]
        if scores.success.any():
            self._has_succeeded = True
            # A larger margin allows a larger reduction.
            self._area *= AREA_DECREASE_FACTOR ** (1 + min(self._parent_margin, 3))
            self._parent_margin = -np.inf
        elif not self._has_succeeded and self._batch_count >= MAX_STALLED_BATCHES:
            self._area = min(1, self._area * AREA_INCREASE_FACTOR)
            self._parent_margin = -np.inf
            self._batch_count = RANDOM_BATCH_COUNT
        self.converged = self._has_succeeded and self.search.spent >= self._effort

    def _sample_rectangles(self, count: int) -> np.ndarray:
        """Return random rectangles, float [count, 7], with the columns of `STATE_FIELDS`."""
        rng = self.search.rng
        centres = rng.beta(2, 2, (count, 2)) * self._image_size
        log_weights = rng.normal(0, 0.5, (count, 1))
        log_aspects = rng.normal(0, 2.5, (count, 1))
        colors = 255 * rng.integers(2, size=(count, 3))
        return np.hstack([centres, log_weights, log_aspects, colors])

    def _sample_child(self) -> np.ndarray:
        """Return a copy of the parent with one mutation or, at the start, a random state."""
        if self._batch_count < RANDOM_BATCH_COUNT and not self._has_succeeded:
            return self._sample_rectangles(self._rectangle_count)
        rng = self.search.rng
        fields = STATE_FIELDS
        child = self._parent.copy()
        index = rng.integers(self._rectangle_count)
        rectangle = child[index]
        sample = self._sample_rectangles(1)[0]
        scale = self._image_size / 224  # Step sizes are in pixels of a 224 px image.
        mutation_index = rng.choice(len(MUTATION_WEIGHTS), p=self._mutation_probabilities)
        match list(MUTATION_WEIGHTS)[mutation_index]:
            case "move one":
                rectangle[fields.centre] += rng.normal(0, rng.choice([2, 6, 20]) * scale)
            case "move all":
                child[:, fields.centre] += rng.normal(0, rng.choice([2, 8]) * scale)
            case "resize":
                rectangle[fields.log_weight.start : fields.log_aspect.stop] += rng.normal(0, 0.5, 2)
            case "reshape":
                rectangle[fields.log_aspect] = sample[fields.log_aspect]
            case "move next to another":
                neighbour = child[index - 1]
                rectangle[fields.centre] = neighbour[fields.centre] + rng.normal(0, 10 * scale)
                log_aspects = [neighbour[fields.log_aspect], sample[fields.log_aspect]]
                rectangle[fields.log_aspect] = rng.choice(log_aspects)
            case "resample":
                rectangle[:] = sample
            case "recolour":
                is_changed = rng.random(3) < 0.6
                levels = rng.choice([0, 128, 255], 3)
                rectangle[fields.color] = np.where(is_changed, levels, rectangle[fields.color])
        child[:, fields.centre] = child[:, fields.centre].clip(0, self._image_size)
        return child

    def _convert_to_action(self, state: np.ndarray) -> np.ndarray:
        """Return the flat integer action for `state`, scaled to the current total area."""
        weights = np.exp(state[:, STATE_FIELDS.log_weight])
        areas = self._area * self._image_size.prod() * weights / weights.sum()
        log_aspects = state[:, STATE_FIELDS.log_aspect]
        # The short side is rounded first, so that the long side can correct the area.
        short_sides = np.rint(np.sqrt(areas / np.exp(np.abs(log_aspects)))).clip(1)
        long_sides = np.floor(areas / short_sides).clip(1)
        tall_sizes = np.hstack([long_sides, short_sides])
        sizes = np.where(log_aspects > 0, tall_sizes, tall_sizes[:, ::-1]).clip(1, self._image_size)
        top_left = np.rint(state[:, STATE_FIELDS.centre] - sizes / 2)
        top_left = top_left.clip(0, self._image_size - sizes)
        action = np.hstack([top_left, top_left + sizes - 1, state[:, STATE_FIELDS.color]])
        # A gray space has no colour columns.
        return action[:, : len(self.search.space.sizes)].astype(np.int64).ravel()

"""`surrogate_gradient`: place a texture, then climb along the gradients of surrogate models."""

import copy
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.presets import Preset
from patch_env.agents.search import MAX_STALLED_QUERIES, Proposals, Search
from patch_env.agents.strategies.learned.learned import Learned
from patch_env.agents.strategies.surrogate_gradient.directions import DirectionSampler
from patch_env.agents.strategy import Strategy
from patch_env.dictionary.surrogate import DEFAULT_SOURCES
from patch_env.episodes.requests import Request
from patch_env.errors import InputError, require_count
from patch_env.inputs.files import Json, PathLike
from patch_env.patches import to_bytes, to_unit
from patch_env.spaces.pixel import PixelSpace

DEFAULT_EFFORT = 128

MAX_PLACEMENT_FRACTION = 1 / 3
"""The fraction of a search's queries that may be spent on placing a texture."""

# The root mean square of a step, for pixels in [0, 1]. Rounding to 8 bits erases a smaller one.
INITIAL_STEP_SIZE = 2 / 255
MIN_STEP_SIZE = 1 / 255
MAX_STEP_SIZE = 8 / 255

STEP_SIZE_FACTOR = 1.08
"""The step size grows by this after a direction that gains, and shrinks after one that does not.

On a quadratic score, the step with the largest expected gain succeeds for about half of them.
"""

# A model's mean gain is in units of the score, and forgets by GAIN_DECAY at each of its directions.
GAIN_DECAY = 0.9
INITIAL_GAIN = 0.3
MIN_GAIN = 0.003


class _ScoredAction(NamedTuple):
    """A pixel action, int [2 + 3 * side * side], and the victim's score for it."""

    action: np.ndarray
    score: float


class _ModelSelector:
    """Draws each model with a probability proportional to its squared recent mean gain.

    Which gradients transfer depends on the victim: a transformer's barely move a ResNet.
    """

    def __init__(self, model_count: int, rng: np.random.Generator) -> None:
        self._gain_sums = np.full(model_count, INITIAL_GAIN)
        self._counts = np.ones(model_count)
        self._rng = rng

    def sample_index(self) -> int:
        weights = (self._gain_sums / self._counts) ** 2
        return int(self._rng.choice(len(weights), p=weights / weights.sum()))

    def record_gain(self, index: int, gain: float) -> None:
        self._gain_sums[index] = GAIN_DECAY * self._gain_sums[index] + gain + MIN_GAIN
        self._counts[index] = GAIN_DECAY * self._counts[index] + 1


class SurrogateGradient(Strategy):
    """Places a texture as `learned` does, then keeps each gradient step that the victim confirms.

    Args:
        effort: the maximum queries on textures. They never exceed a third of the search's.
        surrogates: the models' names, as for `victim`, in a list or joined by "+". By default the
            five from which the default dictionary was built.
        prior: for the placement, as for `learned`.
    """

    spaces = (PixelSpace,)
    uses_textures = True
    has_single_queries = True

    def __init__(
        self,
        effort: int = DEFAULT_EFFORT,
        surrogates: str | Sequence[str] = DEFAULT_SOURCES,
        prior: PathLike | None = None,
    ) -> None:
        self._effort = require_count("effort", effort)
        self._placement_strategy = Learned(prior=prior)
        self.surrogate_names = _parse_model_names(surrogates)

    @classmethod
    def get_default_settings(cls, overrides: Json, preset: Preset) -> Json:
        return {"prior": Learned.get_default_settings({}, preset)["prior"]}

    def provenance(self) -> Json:
        return self._placement_strategy.provenance()

    def propose(self, search: Search) -> Proposals:
        target = search.get_surrogate_target()  # First, so that a class error costs no query.
        placement = yield from self._query_textures(search)
        if not search.over:
            yield from _optimize_pixels(search, placement, target)

    def _query_textures(
        self, search: Search
    ) -> Generator[np.ndarray | Request[Any], Any, _ScoredAction]:
        """Query the textures that `learned` proposes, as pixel actions, and return the best."""
        texture_search = copy.copy(search)
        texture_search.space = search.texture_space
        texture_search.sizes = np.array(search.texture_space.sizes)
        query_limit = min(self._effort, math.ceil(MAX_PLACEMENT_FRACTION * search.left))
        candidates: list[_ScoredAction] = []
        reply = None
        with closing(self._placement_strategy.propose(texture_search)) as proposals:
            while not candidates or (search.spent < query_limit and not search.over):
                proposal = proposals.send(reply)
                if isinstance(proposal, Request):
                    reply = yield proposal
                    continue
                texture_actions = proposal[:, 0]
                positions = texture_actions[:, search.texture_space.fields.place]
                actions = np.hstack([positions, search.get_texture_pixels(texture_actions)])
                reply = yield actions
                candidates.append(_ScoredAction(actions[0], search.score_to_climb(reply)[0]))
        return max(candidates, key=lambda candidate: candidate.score)


def _parse_model_names(surrogates: object) -> tuple[str, ...]:
    values = surrogates.split("+") if isinstance(surrogates, str) else surrogates
    names = list(values) if isinstance(values, list | tuple) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(
            f"surrogates must be names of models, in a list or joined by +; got {surrogates!r:.200}"
        )
    return tuple(dict.fromkeys(name.strip() for name in names))


def _create_actions(position: np.ndarray, patch: Tensor) -> np.ndarray:
    """Return a batch of one pixel action for `patch`, [3, side, side] in [0, 1]."""
    return np.concatenate([position, to_bytes(patch).flatten().numpy()])[None]


def _optimize_pixels(search: Search, start: _ScoredAction, target: int | None) -> Proposals:
    """Try each direction, then its reverse. Return when stalled, so that a new search starts."""
    side = search.texture_space.side
    position = start.action[PixelSpace.fields.place]
    pixels = torch.from_numpy(start.action[PixelSpace.fields.pixels].astype(np.uint8))
    patch = to_unit(pixels.reshape(3, side, side))
    score = start.score
    samplers = [
        DirectionSampler(model, search.image, position, target, search.rng)
        for model in search.surrogates.models.values()
    ]
    selector = _ModelSelector(len(samplers), search.rng)
    step_size = INITIAL_STEP_SIZE
    last_improvement = search.spent

    while not search.over and search.spent - last_improvement < MAX_STALLED_QUERIES:
        model_index = selector.sample_index()
        step = step_size * samplers[model_index].sample(patch)
        previous_score = score
        for signed_step in (step, -step):
            candidate = (patch + signed_step).clamp(0, 1)
            scores = yield _create_actions(position, candidate)
            if search.over:
                return
            candidate_score = search.score_to_climb(scores)[0]
            # A tie is accepted, so that a hidden score leaves a plain transfer attack.
            if candidate_score >= score:
                patch = candidate
                score = candidate_score
                break
        else:
            step_size = max(MIN_STEP_SIZE, step_size / STEP_SIZE_FACTOR)
        if score > previous_score:
            last_improvement = search.spent
            step_size = min(MAX_STEP_SIZE, step_size * STEP_SIZE_FACTOR)
        # A victim's probability may underflow, and so its score be infinite.
        gain = score - previous_score if math.isfinite(previous_score) else 0.0
        selector.record_gain(model_index, gain)

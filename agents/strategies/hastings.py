"""`hastings`, the paper's baseline HPA: Metropolis-Hastings sampling with density exp(Eq. 6)."""

import numpy as np

from patch_env.agents.search import Search
from patch_env.agents.strategy import Strategy
from patch_env.objective import Scores
from patch_env.spaces.monochrome import MonochromeSpace
from patch_env.spaces.texture import TextureSpace

# The authors' values are in pixels of a 224 px image. These are fractions, for any image size.
PROPOSAL_STD = 5 / 224
INITIAL_AREA = 1414.2 / 224**2

TEXTURE_RESAMPLE_PROBABILITY = 0.1
"""The probability that a proposal samples another texture. The paper gives no rule for this."""

# A rectangle's state holds its centre and size in the columns where an action holds two corners.
CENTRE = MonochromeSpace.fields.corner
SIZE = MonochromeSpace.fields.opposite
COLOR = MonochromeSpace.fields.color
TEXTURE = TextureSpace.fields.texture.start


class Hastings(Strategy):
    """A Gaussian random walk with one query per step. Its state is float [patches, numbers]."""

    has_single_queries = True

    def begin(self, search: Search) -> None:
        self._sizes = search.sizes.reshape(-1, len(search.space.sizes))
        self._state = search.rng.integers(self._sizes).astype(float)
        self._reward = -np.inf
        if isinstance(search.space, MonochromeSpace):
            area_per_patch = INITIAL_AREA / len(self._sizes)
            self._state[:, SIZE] = self._sizes[:, CENTRE] * np.sqrt(area_per_patch)

    def ask(self) -> np.ndarray:
        rng = self.search.rng
        max_values = self._sizes - 1
        unclipped = self._state + rng.normal(0, np.maximum(PROPOSAL_STD * self._sizes, 0.5))
        proposal = unclipped.clip(0, max_values)
        if isinstance(self.search.space, TextureSpace):
            is_resampled = rng.random(len(proposal)) < TEXTURE_RESAMPLE_PROBABILITY
            textures = rng.integers(self._sizes[:, TEXTURE])
            proposal[:, TEXTURE] = np.where(is_resampled, textures, self._state[:, TEXTURE])
        action = np.rint(proposal)
        if isinstance(self.search.space, MonochromeSpace):
            centre = proposal[:, CENTRE]
            max_corner = max_values[:, CENTRE]
            # A rectangle may grow until it reaches the further edge of the image.
            size = unclipped[:, SIZE].clip(0, 2 * np.maximum(centre, max_corner - centre))
            proposal[:, SIZE] = size
            top_left = np.rint(centre - size / 2).clip(0, max_corner)
            bottom_right = (np.rint(centre + size / 2) - 1).clip(top_left, max_corner)
            action = np.hstack([top_left, bottom_right, action[:, COLOR]])
        self._proposal = proposal
        return action.astype(np.int64).reshape(1, -1)

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        log_uniform = -self.search.rng.exponential()
        if log_uniform < scores.reward[0] - self._reward:
            self._state = self._proposal
            self._reward = scores.reward[0]

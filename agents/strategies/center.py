"""`center`: the blind baseline, which any agent that reads scores should beat."""

from typing import override

import numpy as np
from scipy import stats

from patch_env.agents.search import Proposals, Search
from patch_env.agents.strategy import MAX_BATCH_SIZE, Strategy
from patch_env.errors import InputError, require_count
from patch_env.spaces.texture import TextureSpace


class Center(Strategy):
    """Each query places all patches anew, near the image's centre, with uniform random textures.

    It reads neither the scores nor the image.

    Args:
        spread: the standard deviation of a patch's row and column, as a fraction of their range.
            The normal distribution is truncated at the image's edges.
        batch: the number of queries in a batch. At 1, none is spent after the first success.
    """

    spaces = (TextureSpace,)
    places_all_patches = True

    def __init__(self, spread: float = 0.1, batch: int = 1) -> None:
        if isinstance(spread, bool) or not isinstance(spread, int | float) or not 0 < spread <= 10:
            raise InputError(f"spread must be a number above 0 and at most 10; got {spread!r}")
        self._spread = spread
        self._batch_size = require_count("batch", batch, MAX_BATCH_SIZE)

    @override
    def propose(self, search: Search) -> Proposals:
        while not search.over:
            yield self._sample_actions(search, min(self._batch_size, search.left))

    def _sample_actions(self, search: Search, count: int) -> np.ndarray:
        """Return int [count, patches, numbers of one patch]."""
        sizes = np.array(search.space.sizes)
        position_field = search.space.fields.place
        actions = search.rng.integers(sizes, size=(count, search.most_patches, len(sizes)))
        positions = actions[..., position_field]  # A view.
        limit = 0.5 / self._spread
        fractions = stats.truncnorm.rvs(
            -limit,
            limit,
            loc=0.5,
            scale=self._spread,
            size=positions.shape,
            random_state=search.rng,
        )
        positions[:] = np.rint(fractions * (sizes[position_field] - 1))
        return actions

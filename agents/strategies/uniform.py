"""`random`: uniform random search, the baseline for every other strategy."""

import numpy as np

from patch_env.agents.presets import Preset
from patch_env.agents.strategy import MAX_BATCH_SIZE, Strategy
from patch_env.errors import require_count
from patch_env.inputs.files import Json
from patch_env.spaces.space import PatchSpace


class Uniform(Strategy):
    """Samples actions uniformly and ignores their scores.

    Args:
        batch: the number of queries in a batch. At 1, none is spent after the first success.
    """

    spaces = (PatchSpace,)

    def __init__(self, batch: int = 1) -> None:
        self._batch_size = require_count("batch", batch, MAX_BATCH_SIZE)

    @classmethod
    def get_default_settings(cls, overrides: Json, preset: Preset) -> Json:
        # A preset that shrinks spends its whole budget anyway, so a batch wastes no queries.
        return {"batch": 16} if preset.shrinks else {}

    def ask(self) -> np.ndarray:
        return self.search.random(self._batch_size)

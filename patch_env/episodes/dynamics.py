"""The interface of a placement episode's dynamics: a batched state machine on integers."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from patch_env.episodes.actions import ActionReader
from patch_env.episodes.batch import Transition
from patch_env.objective import Scores

QueryFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Scores, np.ndarray | int]]
"""`query(rows, patch_actions, is_placed)` scores one candidate for each of `rows`.

`patch_actions` is int [rows, patches, numbers], and `is_placed` is bool [rows, patches].
It also returns the queries that each row cost: more than one where a success was redrawn.
"""


class EpisodeDynamics(Protocol):
    """Decides when an episode queries, what it earns and when it ends. It knows no images.

    Attributes:
        vector_length, vector_low: the vector observation's length and lower bound. The upper is 1.
        progress: [episodes] in [0, 1], how near success the queries so far have come, or None if
            observations do not show that.
        info_dtypes: the keys that it adds to the scores in `info`, with their types.
    """

    action_reader: ActionReader
    vector_length: int
    vector_low: int
    info_dtypes: dict[str, type]

    @property
    def progress(self) -> np.ndarray | None: ...

    def restart(self, rows: np.ndarray) -> None: ...

    def advance(self, rows: np.ndarray, actions: ArrayLike, query: QueryFunction) -> Transition:
        """Take one step. If it raises, the state is unchanged."""

    def get_patches(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `patch_actions` and `is_placed` for the patches that are on the image."""

    def observe_vector(self, rows: np.ndarray) -> np.ndarray:
        """Return float32 [rows, vector_length]."""

    def action_masks(self) -> np.ndarray: ...

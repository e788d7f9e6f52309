"""The attack episode: each step tries a patch in one slot, and keeps it unless it scores worse."""

import numpy as np
from numpy.typing import ArrayLike

from patch_env.episodes.actions import ActionReader
from patch_env.episodes.batch import Transition
from patch_env.episodes.config import DEFAULT_MAX_QUERIES, EpisodeConfig
from patch_env.episodes.dynamics import QueryFunction
from patch_env.errors import InputError
from patch_env.spaces.space import Fields, PatchSpace

GRID_SIDE = 4
"""The observation stores the last gain in each cell of a grid with this many rows and columns."""

_CELL_STRIDES = np.array([GRID_SIDE, 1])


def compute_progress(margin: np.ndarray) -> np.ndarray:
    """Map a margin onto [0, 1]: 0 at minus infinity, and 1 from a margin of 0."""
    return 4.0 / (4.0 - np.minimum(margin, 0.0))


class AttackDynamics:
    """Each step scores one candidate. An episode ends at its first success, or at `max_queries`.

    Attributes:
        fields: the parts of the vector observation, which docs/environments.md describes.
    """

    vector_low = -1

    def __init__(self, space: PatchSpace, config: EpisodeConfig, count: int) -> None:
        if space.has_free_area:
            raise InputError("episode='attack' needs rectangles with a patch_area")
        self._space = space
        self.max_queries = config.max_queries or DEFAULT_MAX_QUERIES
        action_sizes = (config.patches, *space.sizes)
        is_continuous = config.action == "continuous"
        self.action_reader = ActionReader(action_sizes, len(action_sizes), is_continuous)
        self.info_dtypes: dict[str, type] = {"kept": bool, "queries": int}
        self._texture_field = getattr(space.fields, "texture", slice(0))
        self.fields = Fields(
            slots=config.patches * len(space.sizes),
            filled=config.patches,
            best=1,
            action=len(action_sizes),
            gain=1,
            kept=1,
            spent=1,
            textures=sum(space.sizes[self._texture_field]),
            cells=GRID_SIDE**2,
        )
        self.vector_length = self.fields.cells.stop
        self._vector = np.zeros((count, self.vector_length), np.float32)
        self._slots = np.zeros((count, config.patches, len(space.sizes)), np.int64)
        self._is_filled = np.zeros((count, config.patches), bool)
        self._best_margin = np.full(count, -np.inf)
        self._query_count = np.zeros(count, np.int64)
        self.progress = np.zeros(count)

    def restart(self, rows: np.ndarray) -> None:
        for state in (self._vector, self._slots, self._is_filled, self._query_count, self.progress):
            state[rows] = 0
        self._best_margin[rows] = -np.inf

    def advance(self, rows: np.ndarray, actions: ArrayLike, query: QueryFunction) -> Transition:
        query_count = self._query_count[rows]
        choices = self.action_reader.read(actions, query_count)
        slots, is_filled = self.get_patches(rows)
        chosen_slots = (np.arange(len(rows)), choices[:, 0])
        slots[chosen_slots] = choices[:, 1:]
        is_filled[chosen_slots] = True
        scores, query_costs = query(rows, slots, is_filled)

        previous_margin = self._best_margin[rows]
        previous_progress = self.progress[rows]
        is_accepted = (scores.margin >= previous_margin) | scores.success
        best_margin = np.where(is_accepted, scores.margin, previous_margin)
        gain = np.where(query_count, scores.margin - previous_margin, 0.0)
        progress = compute_progress(best_margin)
        query_count += query_costs
        self._best_margin[rows] = best_margin
        self._query_count[rows] = query_count
        self.progress[rows] = progress
        self._record_step(rows, choices, is_accepted, gain, progress, query_count)

        reward = progress - previous_progress + scores.success - query_costs / self.max_queries
        truncated = ~scores.success & (query_count >= self.max_queries)
        info = scores.to_info()
        info["kept"] = is_accepted
        info["queries"] = query_count
        is_scored = query_count.astype(bool)  # All true.
        return Transition(reward, scores.success.copy(), truncated, is_scored, info)

    def _record_step(
        self,
        rows: np.ndarray,
        choices: np.ndarray,
        is_accepted: np.ndarray,
        gain: np.ndarray,
        progress: np.ndarray,
        query_count: np.ndarray,
    ) -> None:
        """Store the accepted patches in their slots, and update the vector observation."""
        fields = self.fields
        patch_actions = choices[:, 1:]
        fractions = (choices + 1) / self.action_reader.sizes
        gain = gain / (1.0 + np.abs(gain))
        vector = self._vector.take(rows, 0)
        vector[:, fields.best.start] = progress
        vector[:, fields.action] = fractions
        vector[:, fields.gain.start] = gain
        vector[:, fields.kept.start] = is_accepted
        vector[:, fields.spent.start] = np.minimum(query_count / self.max_queries, 1)

        positions = np.arange(len(rows))
        if self._texture_field.stop:
            textures = patch_actions[:, self._texture_field.start]
            vector[:, fields.textures][positions, textures] = gain
        cells = (GRID_SIDE * self._space.compute_position(patch_actions)).astype(np.int64)
        vector[:, fields.cells][positions, cells.dot(_CELL_STRIDES)] = gain

        if len(accepted := is_accepted.nonzero()[0]):
            slot = choices[:, 0][accepted]
            stored_slots = (rows[accepted], slot)
            self._slots[stored_slots] = patch_actions.take(accepted, 0)
            self._is_filled[stored_slots] = True
            slot_fractions = vector[:, fields.slots].reshape(len(rows), *self._slots.shape[1:])
            slot_fractions[accepted, slot] = fractions.take(accepted, 0)[:, 1:]
            vector[:, fields.filled][accepted, slot] = 1
        self._vector[rows] = vector

    def get_patches(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._slots.take(rows, 0), self._is_filled.take(rows, 0)

    def observe_vector(self, rows: np.ndarray) -> np.ndarray:
        return self._vector.take(rows, 0)

    def action_masks(self) -> np.ndarray:
        return self.action_reader.compute_masks(self._query_count)

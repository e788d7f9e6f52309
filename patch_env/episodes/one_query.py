"""The paper's episode: choose every number, then make one query and receive Eq. 6."""

import numpy as np
from numpy.typing import ArrayLike

from patch_env.episodes.actions import ActionReader
from patch_env.episodes.batch import Transition
from patch_env.episodes.config import EpisodeConfig
from patch_env.episodes.dynamics import QueryFunction
from patch_env.objective import Scores
from patch_env.spaces.space import PatchSpace


def rescale_reward(reward: np.ndarray) -> np.ndarray:
    """Map Eq. 6's range (-inf, 0] monotonically onto (-1, 0]."""
    return reward / (10 - reward)


class QueryDynamics:
    """Each row chooses its numbers in order. With `stop_at_success` it queries after each patch."""

    vector_low = 0

    def __init__(self, space: PatchSpace, config: EpisodeConfig, count: int) -> None:
        self._patch_count = config.patches
        self._patch_length = len(space.sizes)
        sizes = tuple(space.sizes) * config.patches
        width = {"coordinate": 1, "patch": self._patch_length, "all": len(sizes)}[config.step]
        self.action_reader = ActionReader(sizes, width, config.action == "continuous")
        self.info_dtypes: dict[str, type] = {}
        self.progress = np.zeros(count) if config.stop_at_success else None
        self._query_interval = self._patch_length if config.stop_at_success else len(sizes)
        self._choices = np.zeros((count, len(sizes)), np.int64)
        self._cursor = np.zeros(count, np.int64)  # How many numbers each row has chosen.
        self._columns = np.arange(len(sizes))
        self._step_columns = slice(len(sizes), len(sizes) + len(sizes) // width)
        self.vector_length = self._step_columns.stop + config.stop_at_success

    def restart(self, rows: np.ndarray) -> None:
        self._choices[rows] = 0
        self._cursor[rows] = 0
        if self.progress is not None:
            self.progress[rows] = 0

    def advance(self, rows: np.ndarray, actions: ArrayLike, query: QueryFunction) -> Transition:
        width = self.action_reader.width
        cursor = self._cursor[rows]
        choices = self._choices.take(rows, 0)
        columns = cursor[:, None] + self._columns[:width]
        choices[np.arange(len(rows))[:, None], columns] = self.action_reader.read(actions, cursor)
        cursor += width
        terminated = cursor == len(self._columns)
        is_scored = cursor % self._query_interval == 0

        reward = np.zeros(len(rows))
        info = {}
        if np.count_nonzero(is_scored):
            patches = self._split_patches(choices.compress(is_scored, 0), cursor[is_scored])
            scores, _ = query(rows[is_scored], *patches)
            info = scores.to_info()
            reward[is_scored] = scores.reward
            if self.progress is not None:
                self.progress[rows[is_scored]] = 1 + rescale_reward(scores.log_score)
                terminated[is_scored] |= scores.success
                reward[is_scored] = self._compute_stopping_reward(scores, cursor[is_scored])
                reward[~terminated] = 0
        self._choices[rows] = choices
        self._cursor[rows] = cursor
        return Transition(reward, terminated, np.zeros(len(rows), bool), is_scored, info)

    def _compute_stopping_reward(self, scores: Scores, cursor: np.ndarray) -> np.ndarray:
        """A success earns 1 at the first patch, down to 1 / patches; a failure at most 0."""
        unused_count = self._patch_count - cursor // self._patch_length
        success_reward = (unused_count + 1) / self._patch_count
        return np.where(scores.success, success_reward, rescale_reward(scores.reward))

    def _split_patches(
        self, choices: np.ndarray, cursor: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        last_columns = self._columns[self._patch_length - 1 :: self._patch_length]
        patch_actions = choices.reshape(len(choices), self._patch_count, self._patch_length)
        return patch_actions, last_columns < cursor[:, None]

    def get_patches(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._split_patches(self._choices[rows], self._cursor[rows])

    def observe_vector(self, rows: np.ndarray) -> np.ndarray:
        """Each choice in (0, 1], or 0 until it is made; the next step, one-hot; then `progress`."""
        vector = np.zeros((len(rows), self.vector_length), np.float32)
        cursor = self._cursor[rows][:, None]
        if np.count_nonzero(cursor):
            fractions = (self._choices.take(rows, 0) + 1) / self.action_reader.sizes
            vector[:, : len(self._columns)] = fractions * (self._columns < cursor)
        vector[:, self._step_columns] = self._columns[:: self.action_reader.width] == cursor
        if self.progress is not None:
            vector[:, -1] = self.progress[rows]
        return vector

    def action_masks(self) -> np.ndarray:
        return self.action_reader.compute_masks(self._cursor)

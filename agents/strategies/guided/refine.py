"""`refine`, the default pixel strategy: find a texture and a position, then perturb its pixels."""

import numpy as np

from patch_env.agents.search import Search
from patch_env.agents.strategies.guided.guided import DEFAULT_BATCH_SIZE, Guided
from patch_env.objective import Scores
from patch_env.spaces.pixel import PixelSpace

MOVE_PROBABILITY = 0.25
"""The probability that a mutation changes the patch's position and not its pixels."""


class Refine(Guided):
    """Runs `guided` on the dictionary's textures, then hill-climbs from the best patch.

    Unlike Patch-RS, it benefits from the surrogate models that the dictionary was built on.

    Args:
        effort: the queries to spend on textures before hill climbing starts.
    """

    spaces = (PixelSpace,)
    uses_textures = True

    def __init__(self, effort: int = 128) -> None:
        super().__init__(effort, DEFAULT_BATCH_SIZE)

    def begin(self, search: Search) -> None:
        super().begin(search)
        self._best_action = np.zeros_like(search.sizes)
        self._best_score = -np.inf
        self._merged_action: np.ndarray | None = None

    def ask(self) -> np.ndarray:
        self._is_texture_phase = self.search.spent < self._effort
        if self._is_texture_phase:
            texture_actions = super().ask()
            positions = texture_actions[:, self.search.texture_space.fields.place]
            return np.hstack([positions, self.search.get_texture_pixels(texture_actions)])
        actions = np.array([self._mutate_best_action() for _ in range(DEFAULT_BATCH_SIZE)])
        if self._merged_action is not None:
            actions[0] = self._merged_action
        return actions

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        values = self.search.score_to_climb(scores)
        parent = self._best_action
        improved_actions = actions[values > self._best_score]
        if len(improved_actions):
            self._best_action = actions[values.argmax()]
            self._best_score = values.max()
        self._merged_action = None
        if self._is_texture_phase:
            super().tell(actions, scores)
        elif len(improved_actions) > 1:
            # Mutations that each improve the score usually improve it more when combined.
            merged_action = parent + (improved_actions - parent).sum(0)
            self._merged_action = merged_action.clip(0, self.search.sizes - 1)

    def _mutate_best_action(self) -> np.ndarray:
        """Return a copy with the patch moved, or with the colour of one small block shifted."""
        rng = self.search.rng
        action = self._best_action.copy()
        if rng.random() < MOVE_PROBABILITY:
            max_offset = rng.choice([2, 2, 8, 32])
            action[PixelSpace.fields.place] += rng.integers(-max_offset, max_offset + 1, size=2)
        else:
            side = self._patch_side
            pixels = action[PixelSpace.fields.pixels].reshape(3, side, side)
            block_size = rng.integers(1 + side // 10, 2 + side // 4, size=2).clip(1, side)
            height, width = block_size
            top, left = rng.integers(side - block_size + 1)
            pixels[:, top : top + height, left : left + width] += rng.choice([-128, 128], (3, 1, 1))
        return action.clip(0, self.search.sizes - 1)

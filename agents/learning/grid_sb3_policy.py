"""A Stable-Baselines3 policy for the grid task, on many episodes at once."""

from collections.abc import Generator
from typing import override

import numpy as np

from patch_env.agents.learning.grid_policies import require_grid_pool
from patch_env.agents.learning.policy_directory import PolicyDirectory
from patch_env.agents.learning.sb3_recipes import load_inference_model
from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.episodes.config import DEFAULT_MAX_QUERIES
from patch_env.episodes.grid import TabularEpisodes
from patch_env.episodes.grid_history import GridHistory
from patch_env.spaces.grid import to_cells
from patch_env.tables.table import load_table


class GridSB3Policy(GridStrategy):
    """Samples actions from the global generators, which the caller has seeded."""

    max_queries = DEFAULT_MAX_QUERIES

    def __init__(self, directory: PolicyDirectory) -> None:
        require_grid_pool(directory)
        self._directory = directory

    @override
    def choose_cells(self, history: GridHistory, rng: np.random.Generator) -> Generator[np.ndarray]:
        # SB3 reads the spaces from an env. It is never stepped, so any table will do.
        episodes = TabularEpisodes.from_table(load_table("validation").select_tasks([0]))
        episodes = episodes.create_batch(1, **self._directory.metadata.recipe.form.to_keywords())
        model = load_inference_model(
            self._directory, PlacementVectorEnv.from_episodes(episodes), rng
        )
        recurrent_state = None
        while True:
            actions, recurrent_state = model.predict(history.observations, recurrent_state)
            if actions.ndim == 1:  # Q-learning chooses the cell itself.
                yield actions
            else:
                yield to_cells(episodes.play.action_reader.read(actions, history.query_counts))

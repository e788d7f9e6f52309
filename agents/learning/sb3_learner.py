"""A Stable-Baselines3 algorithm as a `Learner`. Its checkpoints hold no pickled code."""

from collections.abc import Callable, Mapping

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from patch_env.agents.learning.algorithms import run_learning
from patch_env.agents.learning.learner import LearnerState
from patch_env.agents.learning.metadata import Recipe
from patch_env.agents.learning.sb3_recipes import create_training_model
from patch_env.agents.search import Log
from patch_env.envs.vector import PlacementVectorEnv

_EPISODES_PER_LOG = 4
"""For each env, between two log entries of an off-policy algorithm."""


class SB3Learner:
    """A resume starts new episodes and, if the algorithm is off-policy, an empty replay buffer."""

    def __init__(self, recipe: Recipe, envs: PlacementVectorEnv) -> None:
        self.space_identity = envs.episodes.get_identity()
        self._oracle = envs.oracle
        self._restored_query_count = 0
        self._model = create_training_model(recipe, envs)

    @property
    def query_count(self) -> int:
        return self._restored_query_count + self._oracle.queries

    def train(self, total_queries: int, on_progress: Callable[[], None], log: Log) -> None:
        model = self._model
        env_count = model.n_envs

        def should_step() -> bool:
            """Return whether one more query for each env stays within the total."""
            if self.query_count + env_count > total_queries:
                return False
            on_progress()
            return True

        assert model.env is not None
        model.env.seed(np.random.randint(2**31))
        is_off_policy = isinstance(model, OffPolicyAlgorithm)
        log_interval = _EPISODES_PER_LOG * env_count if is_off_policy else 1
        run_learning(model, should_step, log, total_queries, log_interval)

    def get_weights(self) -> Mapping[str, Tensor]:
        return self._model.policy.state_dict()

    def _get_variables(self) -> dict[str, Tensor]:
        """Return the tensors that are learned outside a module: SAC's entropy coefficient."""
        _, variable_names = self._model._get_torch_save_params()
        return {name: getattr(self._model, name) for name in variable_names}

    def get_state(self) -> LearnerState:
        return {"parameters": self._model.get_parameters(), "variables": self._get_variables()}

    def restore_state(self, state: LearnerState, query_count: int) -> None:
        self._model.set_parameters(state["parameters"], device="cpu")
        for name, variable in self._get_variables().items():
            variable.detach().copy_(state["variables"][name].detach())
        self._restored_query_count = query_count
        self._model.num_timesteps = query_count
        if isinstance(self._model, OffPolicyAlgorithm):
            # SB3 compares this with `num_timesteps`, but the replay buffer is empty again.
            self._model.learning_starts += query_count

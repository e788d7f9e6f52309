"""Recipes that train SB3's algorithms on attack episodes, and the models that they describe."""

import numpy as np
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from patch_env.agents.learning.algorithms import (
    ALGORITHMS,
    create_action_noise,
    create_model,
    require_known_hyperparameters,
)
from patch_env.agents.learning.metadata import EpisodeArguments, Hyperparameters, Recipe
from patch_env.agents.learning.policy_directory import PolicyDirectory
from patch_env.agents.learning.sb3_wrappers import GridActions, RescaledActions
from patch_env.envs.sb3 import SB3VecEnv
from patch_env.envs.vector import PatchVectorEnv
from patch_env.errors import InputError

_ON_POLICY: Hyperparameters = {"gamma": 0.9, "n_steps": 16, "learning_rate": 2e-3}
_PPO = _ON_POLICY | {"batch_size": 256, "n_epochs": 4}
_LSTM = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
_OFF_POLICY: Hyperparameters = {
    "gamma": 0.9,
    "buffer_size": 50_000,
    "learning_starts": 1000,
    "train_freq": 1,
}
_Q_LEARNING = _OFF_POLICY | {"learning_rate": 1e-3, "batch_size": 256}

_DEFAULT_HYPERPARAMETERS: dict[str, Hyperparameters] = {
    "ppo": _PPO,
    "recurrent_ppo": _PPO | {"policy_kwargs": _LSTM},
    "maskable_ppo": _PPO,
    "a2c": _ON_POLICY | {"normalize_advantage": True},
    "trpo": _ON_POLICY | {"batch_size": 256},
    "dqn": _Q_LEARNING,
    "qrdqn": _Q_LEARNING | {"policy_kwargs": {"n_quantiles": 8}},
    "sac": _OFF_POLICY,
    "td3": _OFF_POLICY,
    "ddpg": _OFF_POLICY,
    "tqc": _OFF_POLICY,
    "crossq": _OFF_POLICY,
    "ars": {"n_eval_episodes": 64},
}
"""SB3's own defaults update too seldom for a training of this length."""

TABLE_HYPERPARAMETERS: dict[str, Hyperparameters] = {
    algorithm: {"n_steps": 32, "batch_size": 1024, "learning_rate": 1e-3}
    for algorithm in ("ppo", "recurrent_ppo", "maskable_ppo")
}
"""What overrides those on a table, whose sparse rewards need larger batches."""

_CONTINUOUS_ALGORITHMS = ("sac", "td3", "ddpg", "tqc", "crossq", "ars")
_Q_LEARNING_ALGORITHMS = ("dqn", "qrdqn")
_DETERMINISTIC_ALGORITHMS = ("td3", "ddpg")
_RESERVED_HYPERPARAMETERS = ("seed", "device", "tensorboard_log", "verbose", "action_noise")
_ARCHITECTURE_HYPERPARAMETERS = ("policy_kwargs", "use_sde")
_ACTION_NOISE_DEVIATION = 0.2


def create_sb3_recipe(
    algorithm: str, overrides: Hyperparameters, observation: str, max_queries: int
) -> Recipe:
    """Return the recipe for attack episodes of `max_queries`, with all hyperparameters."""
    if algorithm not in ALGORITHMS:
        raise InputError(
            f"algorithm must be learned, grid_a2c or one of {', '.join(ALGORITHMS)}; "
            f"got {algorithm!r}"
        )
    require_known_hyperparameters(algorithm, overrides, _RESERVED_HYPERPARAMETERS)
    episode_arguments = EpisodeArguments(
        episode="attack",
        step="patch",
        observation=observation,
        action="continuous" if algorithm in _CONTINUOUS_ALGORITHMS else "discrete",
        max_queries=max_queries,
    )
    hyperparameters = _DEFAULT_HYPERPARAMETERS[algorithm] | overrides
    return Recipe(algorithm=algorithm, form=episode_arguments, settings=hyperparameters)


def _wrap_envs(recipe: Recipe, envs: PatchVectorEnv) -> VecEnv:
    if recipe.algorithm in _Q_LEARNING_ALGORITHMS:
        return GridActions(SB3VecEnv(envs), envs.episodes.space)
    return SB3VecEnv(envs)


def create_training_model(recipe: Recipe, envs: PatchVectorEnv) -> BaseAlgorithm:
    """Return the recipe's untrained model on `envs`."""
    wrapped_envs = _wrap_envs(recipe, envs)
    hyperparameters = dict(recipe.settings)
    if recipe.algorithm in _DETERMINISTIC_ALGORITHMS:
        hyperparameters["action_noise"] = create_action_noise(wrapped_envs, _ACTION_NOISE_DEVIATION)
    is_on_policy = "buffer_size" not in hyperparameters
    if is_on_policy and "batch_size" in hyperparameters:
        rollout_size = hyperparameters["n_steps"] * envs.num_envs
        hyperparameters["batch_size"] = min(hyperparameters["batch_size"], rollout_size)
    return create_model(recipe.algorithm, wrapped_envs, hyperparameters, recipe.observation)


def load_inference_model(
    directory: PolicyDirectory, envs: PatchVectorEnv, rng: np.random.Generator
) -> BaseAlgorithm:
    """Return the stored policy's model on `envs`, which may be at another image size."""
    recipe = directory.metadata.recipe
    hyperparameters = {
        name: value
        for name, value in recipe.settings.items()
        if name in _ARCHITECTURE_HYPERPARAMETERS
    }
    if "buffer_size" in recipe.settings:
        hyperparameters["buffer_size"] = 1  # Inference stores no transitions.
    wrapped_envs = _wrap_envs(recipe, envs)
    # Continuous actions and the grid of Q-learning do not depend on the image size.
    if isinstance(wrapped_envs.action_space, spaces.MultiDiscrete):
        wrapped_envs = RescaledActions(wrapped_envs, directory.metadata.space["sizes"])
    model = create_model(recipe.algorithm, wrapped_envs, hyperparameters, recipe.observation)
    directory.load_weights(model.policy)
    if isinstance(model, DQN | QRDQN):  # A greedy policy would repeat a failed episode.
        model.action_space.seed(int(rng.integers(2**31)))
        model.exploration_rate = model.exploration_final_eps
    return model

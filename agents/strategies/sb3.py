"""Stable-Baselines3's algorithms as per-image agents, tuned to learn within hundreds of queries.

With SB3's own defaults, the first update comes after more steps than a whole attack takes.
"""

import math
from typing import ClassVar, NamedTuple, override

from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnv

from patch_env.agents.learning.algorithms import (
    create_action_noise,
    create_model,
    require_known_hyperparameters,
    run_learning,
)
from patch_env.agents.learning.metadata import Hyperparameters
from patch_env.agents.learning.sb3_wrappers import StandardisedRewards
from patch_env.agents.presets import Preset
from patch_env.agents.search import Search
from patch_env.agents.strategy import MAX_BATCH_SIZE, Strategy
from patch_env.envs.sb3 import SB3VecEnv
from patch_env.errors import InputError, require_count
from patch_env.inputs.files import Json
from patch_env.seeding import seed_global_generators


class ActionFormat(NamedTuple):
    """The env's `step` and `action` arguments."""

    step: str
    action: str


_STEPS = ("all", "patch", "coordinate")
_DISCRETE_FORMATS = tuple(ActionFormat(step, "discrete") for step in _STEPS)
_CONTINUOUS_FORMATS = tuple(ActionFormat(step, "continuous") for step in _STEPS)


class SB3Strategy(Strategy):
    """Trains a new model in each search. Its exploration is the attack.

    Args:
        batch: the number of parallel episodes; 0 selects `default_batch_size`.
        step, action: the env's arguments, by default the first match in `action_formats`.
        settings: hyperparameters of the algorithm, which override the tuned ones.
    """

    algorithm: ClassVar[str]
    default_batch_size: ClassVar[int] = 16
    action_formats: ClassVar[tuple[ActionFormat, ...]] = _DISCRETE_FORMATS + _CONTINUOUS_FORMATS

    def __init__(
        self, batch: int = 0, step: str | None = None, action: str | None = None, **settings: object
    ) -> None:
        batch = batch or self.default_batch_size
        self._batch_size = require_count("batch", batch, MAX_BATCH_SIZE, minimum=2)
        require_known_hyperparameters(self.algorithm, settings)
        self._overrides = settings
        action_format = self._find_action_format(step, action)
        if action_format is None:
            supported_formats = ", ".join(str(tuple(pair)) for pair in self.action_formats)
            alternatives = ", ".join(
                agent.algorithm for agent in _AGENTS if agent._find_action_format(step, action)
            )
            raise InputError(
                f"agent {self.algorithm} takes (step, action) of {supported_formats}; got "
                f"{step, action}. Agents that take it: {alternatives or 'none'}"
            )
        self._action_format = action_format

    @classmethod
    def _find_action_format(cls, step: str | None, action: str | None) -> ActionFormat | None:
        """Return the first supported format that matches. None matches any value."""
        for action_format in cls.action_formats:
            if step in (None, action_format.step) and action in (None, action_format.action):
                return action_format
        return None

    @classmethod
    @override
    def get_default_settings(cls, explicit_settings: Json, preset: Preset) -> Json:
        defaults = {"batch": cls.default_batch_size}
        action_format = cls._find_action_format(
            explicit_settings.get("step"), explicit_settings.get("action")
        )
        return defaults | action_format._asdict() if action_format else defaults

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        """Return the tuned arguments of the algorithm. `episode_length` is in steps."""
        raise NotImplementedError

    @override
    def run(self, search: Search) -> None:
        if search.left < self._batch_size:  # Too few queries for one update.
            while not search.over:
                search.evaluate(search.random(1))
            return

        def should_step() -> bool:
            return not search.over and search.left >= self._batch_size

        envs = SB3VecEnv(search.envs(self._batch_size, **self._action_format._asdict()))
        episode_length = len(search.sizes) // math.prod(envs.action_space.shape or ())
        tuned_hyperparameters = self.get_hyperparameters(envs, episode_length)
        hyperparameters = {"gamma": 1} | tuned_hyperparameters | self._overrides
        with seed_global_generators(search.rng):
            model = create_model(self.algorithm, StandardisedRewards(envs), hyperparameters)
            run_learning(model, should_step, search.log)


def _get_actor_critic_arguments(envs: VecEnv) -> Hyperparameters:
    arguments: Hyperparameters = {"net_arch": [32]}
    if isinstance(envs.action_space, Box):
        # SB3's initial deviation, 1, would clip a third of all continuous actions.
        arguments["log_std_init"] = -0.7
    return arguments


class A2C(SB3Strategy):
    algorithm = "a2c"

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        return {
            "n_steps": episode_length,
            "learning_rate": 0.02,
            "normalize_advantage": True,
            "use_rms_prop": False,
            "policy_kwargs": _get_actor_critic_arguments(envs),
        }


class PPO(SB3Strategy):
    algorithm = "ppo"

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        return {
            "n_steps": episode_length,
            "batch_size": episode_length * envs.num_envs,
            "n_epochs": 2,
            "gae_lambda": 1,
            "learning_rate": 0.01,
            "policy_kwargs": _get_actor_critic_arguments(envs),
        }


class MaskablePPO(PPO):
    algorithm = "maskable_ppo"
    action_formats = _DISCRETE_FORMATS[::-1]  # Masks matter only for step="coordinate".


class RecurrentPPO(PPO):
    algorithm = "recurrent_ppo"

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        hyperparameters = super().get_hyperparameters(envs, episode_length)
        hyperparameters["policy_kwargs"] |= {"lstm_hidden_size": 32, "enable_critic_lstm": False}
        return hyperparameters


class _OffPolicyStrategy(SB3Strategy):
    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        return {
            "buffer_size": 10_000 * episode_length,
            "learning_starts": 48 * episode_length,
            "train_freq": episode_length,
            "gradient_steps": 8,
            "batch_size": 64,
            "learning_rate": 0.003,
            "policy_kwargs": {"net_arch": [64, 64]},
        }


class DQN(_OffPolicyStrategy):
    algorithm = "dqn"
    action_formats = (ActionFormat("coordinate", "discrete"),)
    # SB3 explores in all envs at once or in none, so a large batch repeats its greedy action.
    default_batch_size = 4

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        exploration_rate = min(0.5, 2.5 / episode_length)
        return super().get_hyperparameters(envs, episode_length) | {
            "exploration_initial_eps": exploration_rate,
            "exploration_final_eps": exploration_rate,
            # Whole-episode returns: bootstrapping from untried actions' values learns nothing.
            "n_steps": episode_length,
            "gradient_steps": 4,
        }


class SAC(_OffPolicyStrategy):
    algorithm = "sac"
    action_formats = _CONTINUOUS_FORMATS

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        return super().get_hyperparameters(envs, episode_length) | {"ent_coef": "auto_0.2"}


class TD3(_OffPolicyStrategy):
    algorithm = "td3"
    action_formats = _CONTINUOUS_FORMATS

    def get_hyperparameters(self, envs: VecEnv, episode_length: int) -> Hyperparameters:
        action_noise = create_action_noise(envs, standard_deviation=0.15)
        return super().get_hyperparameters(envs, episode_length) | {"action_noise": action_noise}


_AGENTS = (PPO, A2C, DQN, SAC, TD3, RecurrentPPO, MaskablePPO)

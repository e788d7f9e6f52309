"""The Stable-Baselines3 integration: create an algorithm's model by name, and let it learn.

Per-image agents, cross-image training and stored policies all go through this module. SB3 draws
from the global generators, so callers wrap it in `seed_global_generators`.
"""

import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from numbers import Real
from typing import override

import numpy as np
import sb3_contrib
import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv

from patch_env.agents.learning.metadata import Hyperparameters
from patch_env.agents.learning.sb3_wrappers import StepGate, StopLearning
from patch_env.agents.search import Log
from patch_env.errors import InputError

ALGORITHMS: dict[str, Callable[..., BaseAlgorithm]] = {
    "ppo": stable_baselines3.PPO,
    "recurrent_ppo": sb3_contrib.RecurrentPPO,
    "maskable_ppo": sb3_contrib.MaskablePPO,
    "a2c": stable_baselines3.A2C,
    "trpo": sb3_contrib.TRPO,
    "dqn": stable_baselines3.DQN,
    "qrdqn": sb3_contrib.QRDQN,
    "sac": stable_baselines3.SAC,
    "td3": stable_baselines3.TD3,
    "ddpg": stable_baselines3.DDPG,
    "tqc": sb3_contrib.TQC,
    "crossq": sb3_contrib.CrossQ,
    "ars": sb3_contrib.ARS,
}

_POLICY_PREFIX_BY_OBSERVATION = {"vector": "Mlp", "image": "Cnn", "dict": "MultiInput"}


def require_known_hyperparameters(
    algorithm: str, hyperparameters: Hyperparameters, reserved_names: Collection[str] = ()
) -> None:
    """Raise `InputError` for a name that the algorithm does not take, or that the caller sets."""
    known_names = inspect.signature(ALGORITHMS[algorithm]).parameters.keys()
    settable_names = known_names - {"policy", "env", "_init_setup_model", *reserved_names}
    if unknown_names := sorted(hyperparameters.keys() - settable_names):
        raise InputError(f"algorithm {algorithm} has no setting {unknown_names[0]!r}")


def create_action_noise(envs: VecEnv, standard_deviation: float) -> NormalActionNoise:
    """Return the exploration noise of a deterministic policy, whose actions are in [-1, 1]."""
    mean = np.zeros(envs.action_space.shape or ())
    return NormalActionNoise(mean, np.full_like(mean, standard_deviation))


def create_model(
    algorithm: str, envs: VecEnv, hyperparameters: Hyperparameters, observation: str = "vector"
) -> BaseAlgorithm:
    """Return an untrained model, with the policy class that reads the envs' `observation`."""
    suffix = "LstmPolicy" if algorithm == "recurrent_ppo" else "Policy"
    policy_name = _POLICY_PREFIX_BY_OBSERVATION[observation] + suffix
    # Policies are small, so transfers would cost more than an accelerator saves.
    arguments = {"device": "cpu"} | hyperparameters
    try:
        # SB3 inserts keys into this dict, which may belong to a stored recipe.
        arguments["policy_kwargs"] = dict(hyperparameters.get("policy_kwargs") or {})
        return ALGORITHMS[algorithm](policy_name, envs, **arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"algorithm {algorithm} rejects its settings: {error}") from error


class _LogWriter(KVWriter):
    """Forwards SB3's scalar metrics, other than timings, to `log`."""

    def __init__(self, log: Log) -> None:
        self._log = log

    @override
    def write(self, key_values: dict[str, object], key_excluded: object, step: int = 0) -> None:
        for name, value in key_values.items():
            if isinstance(value, Real) and not name.startswith("time/"):
                self._log(name, float(value))


def run_learning(
    model: BaseAlgorithm,
    should_step: Callable[[], bool],
    log: Log,
    total_timesteps: int = sys.maxsize,
    log_interval: int = 1,
) -> None:
    """Train `model` from its `num_timesteps` until `total_timesteps`, or until told to stop.

    Args:
        should_step: called before each step of the envs. False ends the training.
        total_timesteps: summed over the envs. Schedules, such as DQN's exploration, end there.
        log_interval: in episodes for an off-policy algorithm, and in updates for the others.
    """
    envs = model.get_env()
    assert envs is not None
    model.set_logger(Logger(None, [_LogWriter(log)]))
    model.action_space.seed(np.random.randint(2**31))
    gate = StepGate(envs, should_step, model.num_timesteps)
    model.env = gate
    with suppress(StopLearning):
        # ARS counts one step of n envs as n * n timesteps, so its `learn` returns early.
        while gate.timestep_count < total_timesteps:
            model.num_timesteps = gate.timestep_count
            model.learn(
                total_timesteps - gate.timestep_count,
                log_interval=log_interval,
                reset_num_timesteps=False,
            )
    model.env = envs

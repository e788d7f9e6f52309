"""`VecEnv` wrappers that adapt patch envs to Stable-Baselines3's algorithms."""

from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from patch_env.spaces.rescaling import rescale_actions
from patch_env.spaces.space import PatchSpace

_GRID_LEVELS_BY_FIELD = {"place": 5, "crop": 1, "corner": 3, "opposite": 3, "color": 2}


class _IdentityWrapper(VecEnvWrapper):
    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


class StopLearning(Exception):
    """Unwinds an algorithm's `learn`."""


class StepGate(_IdentityWrapper):
    """Counts timesteps, and raises `StopLearning` before a step if `should_step()` is false.

    A callback cannot do this, because ARS ignores its result.
    """

    def __init__(self, envs: VecEnv, should_step: Callable[[], bool], timestep_count: int) -> None:
        super().__init__(envs)
        self._should_step = should_step
        self.timestep_count = timestep_count

    def step_async(self, actions: np.ndarray) -> None:
        if not self._should_step():
            raise StopLearning
        self.timestep_count += self.num_envs
        self.venv.step_async(actions)


class StandardisedRewards(_IdentityWrapper):
    """Standardises rewards by the first batch's mean and deviation, and compresses outliers.

    Eq. 6 is far from 0 and varies little, which a new value function is slow to fit.
    """

    _reference_rewards: np.ndarray | None = None

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        if dones.all():  # Without `stop_at_success`, all episodes end together.
            if self._reference_rewards is None:
                self._reference_rewards = rewards
            reference = self._reference_rewards
            rewards = np.arcsinh((rewards - reference.mean()) / (reference.std() or 1))
        return observations, rewards, dones, infos


class GridActions(_IdentityWrapper):
    """Flattens an attack episode's action to one `Discrete` value, for Q-learning.

    Every slot and texture stays available. The other fields are reduced to a coarse grid.
    The grid task, which has no slot, keeps all of its actions.
    """

    def __init__(self, envs: VecEnv, space: PatchSpace) -> None:
        assert isinstance(envs.action_space, spaces.MultiDiscrete)
        self._sizes = envs.action_space.nvec
        self._level_counts = self._sizes.copy()
        patch_level_counts = self._level_counts[1:]  # A view. Index 0 is the slot.
        has_slot = len(self._sizes) > len(space.sizes)
        for name, level_count in _GRID_LEVELS_BY_FIELD.items():
            if has_slot and hasattr(space.fields, name):
                patch_level_counts[getattr(space.fields, name)] = level_count
        super().__init__(envs, action_space=spaces.Discrete(self._level_counts.prod()))

    def step_async(self, actions: np.ndarray) -> None:
        cells = np.stack(np.unravel_index(actions, self._level_counts), axis=1)
        self.venv.step_async(rescale_actions(cells, self._level_counts, self._sizes))


class RescaledActions(_IdentityWrapper):
    """Takes the actions of a policy that was trained at another image size.

    Args:
        patch_sizes: the `sizes` of the patch space that it was trained on.
    """

    def __init__(self, envs: VecEnv, patch_sizes: Sequence[int]) -> None:
        assert isinstance(envs.action_space, spaces.MultiDiscrete)
        self._sizes = envs.action_space.nvec
        self._policy_sizes = self._sizes.copy()
        self._policy_sizes[-len(patch_sizes) :] = patch_sizes  # A slot may precede them.
        super().__init__(envs, action_space=spaces.MultiDiscrete(self._policy_sizes))

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(rescale_actions(actions, self._policy_sizes, self._sizes))

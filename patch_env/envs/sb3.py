"""The adapter for Stable-Baselines3, which does not take a Gymnasium `VectorEnv`."""

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from patch_env.envs.base import Info
from patch_env.envs.single import create_info
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.batch import Observations
from patch_env.errors import InputError

# The vector env's names for attributes that SB3 reads from each single env.
_SINGLE_ENV_ATTRIBUTES = {name: f"single_{name}" for name in ("action_space", "observation_space")}


class SB3VecEnv(VecEnv):
    """`SB3VecEnv(gym.make_vec(...))`: SB3's `VecEnv`, with one victim call for each step.

    Attributes:
        oracle: the wrapped env's.
    """

    def __init__(self, envs: PatchVectorEnv) -> None:
        is_patch_env = isinstance(envs, PatchVectorEnv)
        if not is_patch_env or envs.autoreset_mode != AutoresetMode.SAME_STEP:
            raise InputError(
                "envs must come straight from gym.make_vec('patch_env:...'), with the default "
                "vectorization_mode and autoreset_mode"
            )
        if envs.array_type != "numpy":
            raise InputError(
                f"Stable-Baselines3 takes NumPy arrays, but envs has "
                f"array_type={envs.array_type!r}: call gym.make_vec without array_type"
            )
        self._envs = envs
        self._reset_info = create_info(envs.episodes, {})
        self._task_keys = list(envs.episodes.get_task_info())
        self.oracle = envs.oracle
        self._returns = np.zeros(envs.num_envs)
        self._lengths = np.zeros(envs.num_envs, int)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def _read_task_info(self, info: Info, row: int) -> Info:
        return {key: info[key].item(row) for key in self._task_keys}

    def reset(self) -> Observations:
        episodes = self._envs.episodes
        for row, options in enumerate(self._options):
            episodes.configure(np.array([row]), [None], options)
        observations, info = self._envs.reset(seed=list(self._seeds))
        self.reset_infos = [
            self._reset_info | self._read_task_info(info, row) for row in range(self.num_envs)
        ]
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = 0
        self._lengths[:] = 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Observations, np.ndarray, np.ndarray, list[Info]]:
        observations, reward, terminated, truncated, info = self._envs.step(self._actions)
        ended = terminated | truncated
        names = [name for name in info if not name.startswith(("_", "final_"))]
        rows = zip(*(info[name].tolist() for name in names), strict=True)
        infos = [dict(zip(names, values, strict=True)) for values in rows]
        self._returns += reward
        self._lengths += 1
        for row in np.flatnonzero(ended).tolist():
            self.reset_infos[row] = self._reset_info | self._read_task_info(info, row)
            infos[row] |= {
                **self._read_task_info(info["final_info"], row),
                "terminal_observation": info["final_obs"][row],
                "TimeLimit.truncated": bool(truncated[row] and not terminated[row]),
                "episode": {"r": self._returns.item(row), "l": self._lengths.item(row)},
            }
        self._returns[ended] = 0
        self._lengths[ended] = 0
        return observations, reward.astype(np.float32), ended, infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        value = getattr(self._envs, _SINGLE_ENV_ATTRIBUTES.get(attr_name, attr_name))
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        setattr(self._envs, attr_name, value)

    def env_method(
        self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object
    ) -> list:
        """The envs share their state, so a method such as `commit` is called once for all."""
        result = getattr(self._envs, method_name)(*args, **kwargs)
        is_by_row = method_name in ("action_masks", "render") and result is not None
        return [result[row] if is_by_row else result for row in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # It reports each episode's return as SB3's Monitor does.
        return [wrapper_class.__name__ == "Monitor" for _ in self._get_indices(indices)]

    def get_images(self) -> list[np.ndarray | None]:
        return self.env_method("render")

    def close(self) -> None:
        self._envs.close()

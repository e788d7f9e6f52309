"""The `VectorEnv` adapter: one batch of queries for a step of all episodes."""

from typing import Any, Literal, Self, cast, get_args

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike
from torch import Tensor

from patch_env.envs.base import EnvBase, Info
from patch_env.envs.single import PatchEnv
from patch_env.envs.tensors import to_host, to_tensors
from patch_env.episodes.actions import to_action_array
from patch_env.episodes.batch import Episodes, MixedObservations, Observations, Transition
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.errors import InputError, require_choice

ArrayType = Literal["numpy", "torch"]

_AUTORESET_MODES: dict[AutoresetMode | str, AutoresetMode] = {
    spelling: mode for mode in AutoresetMode for spelling in (mode, mode.value, mode.name.lower())
}


def _split_rows(observations: Observations) -> np.ndarray:
    """Return an object array that holds each row's observation."""
    if not isinstance(observations, dict):
        return np.fromiter(observations, object)
    rows = zip(*observations.values(), strict=True)
    return np.fromiter((dict(zip(observations, row, strict=True)) for row in rows), object)


def _clear_other_rows(values: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    """Return a copy of `values` [rows], with zeros where `is_selected` is false."""
    if values.dtype.kind == "f":  # An infinite score times 0 would be NaN.
        return np.where(is_selected, values, 0)
    return values * is_selected


class PatchVectorEnv[E: Episodes, Array = np.ndarray](EnvBase, VectorEnv):
    """`num_envs` episodes on one oracle, whose queries form one batch in each step.

    It takes the single env's arguments too. The default `autoreset_mode` is same-step. Under
    next-step, one-step episodes would spend half of their steps on resets, and receive 0 for them,
    which is above every real reward.

    With `array_type="torch"` it returns tensors in place of arrays, and `info["final_obs"]` is one
    batch. Either kind takes both as arguments.

    Attributes:
        device: where the returned tensors are, which is the victim's device. None for NumPy.
    """

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: str = "same_step",
        array_type: ArrayType = "numpy",
        **arguments: Any,
    ) -> None:
        validated = self.arguments_type(**arguments)
        episodes = cast(E, validated.build_episodes().create_batch(num_envs))
        self._initialize(episodes, autoreset_mode, array_type)
        self.render_mode = validated.render_mode

    @classmethod
    def from_episodes(
        cls, episodes: E, autoreset_mode: str = "same_step", array_type: ArrayType = "numpy"
    ) -> Self:
        """Return a vector env that steps existing `episodes`, and so uses their oracle."""
        envs = cls.__new__(cls)
        envs._initialize(episodes, autoreset_mode, array_type)
        return envs

    def _initialize(self, episodes: E, autoreset_mode: str, array_type: ArrayType) -> None:
        require_choice("array_type", array_type, get_args(ArrayType))
        require_choice("autoreset_mode", autoreset_mode, _AUTORESET_MODES)
        self.autoreset_mode = _AUTORESET_MODES[autoreset_mode]  # TorchRL reads this attribute.
        self.metadata = PatchEnv.metadata | {"autoreset_mode": self.autoreset_mode}
        self.array_type = array_type
        self.device: torch.device | None = episodes.device if array_type == "torch" else None
        self.episodes = episodes
        self.oracle = episodes.oracle
        self.num_envs = episodes.count
        self.single_action_space = episodes.action_space
        self.single_observation_space = episodes.observation_space
        self.action_space = batch_space(episodes.action_space, self.num_envs)
        self.observation_space = batch_space(episodes.observation_space, self.num_envs)
        self._all_rows = np.arange(self.num_envs)
        self._full_mask = np.ones(self.num_envs, bool)
        self._needs_reset = np.zeros(self.num_envs, bool)

    def _observe_all_rows(self) -> MixedObservations:
        if self.device is None:
            return self.episodes.observe(self._all_rows)
        return self.episodes.observe_on_device(self._all_rows)

    def _convert_results(self, results: object) -> Any:
        """Return the arrays in `results` as `array_type`."""
        return results if self.device is None else to_tensors(results, self.device)

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: Info | None = None
    ) -> tuple[Array | dict[str, Array], Info]:
        """Start new episodes.

        Args:
            seed: one for each env; or one integer, of which env i gets `seed + i`.
            options: `index` pins a task index, or one for each env, and `victim_index` one of a
                list of victims. `reset_mask`, bool [num_envs], selects the envs to reset.
        """
        options = {name: to_host(value) for name, value in (options or {}).items()}
        rows = self._read_reset_mask(options.pop("reset_mask", None))
        if isinstance(seed, list | tuple):
            if len(seed) != self.num_envs:
                raise InputError(
                    f"seed must be one integer, or one for each of {self.num_envs} envs; "
                    f"got {len(seed)}"
                )
            seeds = [seed[row] for row in rows]
        else:
            super().reset(seed=seed)
            seeds = [None if seed is None else seed + row for row in rows.tolist()]
        self.episodes.configure(rows, seeds, options)
        self.episodes.reset(rows)
        self._needs_reset[rows] = False
        info = self._create_info({}, np.zeros(self.num_envs, bool))
        for name in self.episodes.get_task_info():
            info["_" + name] = np.isin(self._all_rows, rows)
        return self._convert_results((self._observe_all_rows(), info))

    def _read_reset_mask(self, reset_mask: ArrayLike | None) -> np.ndarray:
        """Return the rows to reset."""
        if reset_mask is None:
            return self._all_rows
        mask = np.asarray(reset_mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise InputError(
                f"reset_mask must be {self.num_envs} booleans, one for each env; "
                f"got {mask.dtype} of shape {mask.shape}"
            )
        return self._all_rows[mask]

    def step(
        self, actions: ArrayLike | Tensor
    ) -> tuple[Array | dict[str, Array], Array, Array, Array, Info]:
        """Advance every env. With autoreset disabled, it raises `InputError` if one has ended."""
        space = self.single_action_space
        actions = to_action_array(to_host(actions), (self.num_envs, *(space.shape or ())), space)
        if np.count_nonzero(self._needs_reset):
            reward, terminated, truncated, is_scored, info_values = self._step_or_reset(actions)
        else:
            transition = self.episodes.step(self._all_rows, actions)
            reward, terminated, truncated, is_scored, info_values = transition
        info = self._create_info(info_values, is_scored)
        has_ended = terminated | truncated
        if self.autoreset_mode != AutoresetMode.SAME_STEP:
            self._needs_reset = has_ended
        elif np.count_nonzero(has_ended):
            info |= self._reset_ended_rows(has_ended, info)
        observations = self._observe_all_rows()
        return self._convert_results((observations, reward, terminated, truncated, info))

    def _step_or_reset(self, actions: np.ndarray) -> Transition:
        """Under next-step autoreset, reset the rows that have ended, and step the others."""
        ended_rows = self._needs_reset.nonzero()[0]
        if self.autoreset_mode == AutoresetMode.DISABLED:
            raise InputError(f"envs {ended_rows.tolist()} have ended: reset them with a reset_mask")
        reward = np.zeros(self.num_envs)
        terminated, truncated, is_scored = np.zeros((3, self.num_envs), bool)
        info_values: dict[str, np.ndarray] = {}
        if len(rows := (~self._needs_reset).nonzero()[0]):
            transition = self.episodes.step(rows, actions.take(rows, 0))
            reward[rows], terminated[rows], truncated[rows], is_scored[rows], _ = transition
            info_values = transition.info
        self.episodes.reset(ended_rows)
        return Transition(reward, terminated, truncated, is_scored, info_values)

    def _create_info(self, info_values: dict[str, np.ndarray], is_scored: np.ndarray) -> Info:
        """Return Gymnasium's vector info: an array [num_envs] and a mask `_key` for each key."""
        info: Info = {}
        is_all_scored = np.count_nonzero(is_scored) == self.num_envs
        for name, dtype in self.episodes.info_dtypes.items():
            if is_all_scored:
                info[name] = info_values[name]
            else:
                info[name] = np.zeros(self.num_envs, dtype)
                info[name][is_scored] = info_values.get(name, 0)
            info["_" + name] = is_scored.copy()
        info["is_success"] = info["success"].copy()  # Stable-Baselines3 reads this key.
        info["_is_success"] = is_scored.copy()
        info["scored"] = is_scored
        info["_scored"] = self._full_mask.copy()
        for name, indices in self.episodes.get_task_info().items():
            info[name] = indices
            info["_" + name] = self._full_mask.copy()
        return info

    def _reset_ended_rows(self, has_ended: np.ndarray, info: Info) -> Info:
        """Reset the rows that have just ended, and return the `info` entries for that."""
        rows = has_ended.nonzero()[0]
        final_observations: MixedObservations
        if self.array_type == "torch":
            final_observations = self._observe_all_rows()
        else:
            final_observations = np.empty(self.num_envs, object)
            final_observations[rows] = _split_rows(self.episodes.observe(rows))
        final_info = {name: _clear_other_rows(values, has_ended) for name, values in info.items()}
        self.episodes.reset(rows)
        return {
            **self.episodes.get_task_info(),
            "final_obs": final_observations,
            "_final_obs": has_ended,
            "final_info": final_info,
            "_final_info": has_ended.copy(),
        }

    def render(self) -> tuple[np.ndarray, ...] | None:
        return tuple(map(self.episodes.render, range(self.num_envs))) if self.render_mode else None


class PlacementVectorEnv[Array = np.ndarray](PatchVectorEnv[PlacementEpisodes, Array]):
    def commit(self, action: ArrayLike | Tensor, index: int | Tensor | None = None) -> None:
        """Make the patches of `action` part of task `index`'s image, by default the envs' task."""
        if isinstance(index, Tensor):
            index = cast(int, index.tolist())  # `commit` rejects a list or a fraction.
        self.episodes.commit(to_host(action), index)

    def action_masks(self) -> Array:
        return self._convert_results(self.episodes.action_masks())

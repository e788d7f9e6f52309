"""The adapter for TorchRL, which the `torchrl` extra installs.

TorchRL's own `GymWrapper` converts actions and reset masks to NumPy. Under same-step autoreset it
also spends queries to infer its specs, and replaces a final dict observation with zeros.
"""

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from patch_env.envs.base import Info
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.batch import Episodes
from patch_env.errors import InputError

_INFO_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


def _convert_space(space: Space, device: torch.device) -> TensorSpec:
    """Return the spec of one env's `space`. Discrete values are indices, not one-hot."""
    if isinstance(space, spaces.Dict):
        subspecs = {name: _convert_space(subspace, device) for name, subspace in space.items()}
        return Composite(subspecs, device=device)
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), device=device)
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space.nvec.tolist(), device=device)
    assert isinstance(space, spaces.Box)
    low = torch.tensor(space.low, device=device)
    high = torch.tensor(space.high, device=device)
    return Bounded(low, high, space.shape, device, low.dtype)


class TorchRLEnv(EnvBase):
    """`TorchRLEnv(gym.make_vec(...))`: a TorchRL env [num_envs], on the victim's device.

    It steps the episodes of `envs`, whatever their `array_type` and `autoreset_mode`: TorchRL
    itself resets those that end. Its entries are `observation` (or the keys of a dict observation),
    `action`, `reward`, the three flags, and `info`, which has the keys of a single env's.

    Attributes:
        oracle: the wrapped env's.
    """

    def __init__(self, envs: PatchVectorEnv) -> None:
        if not isinstance(envs, PatchVectorEnv):
            raise InputError(
                "envs must come straight from gym.make_vec('patch_env:...'), with the default "
                "vectorization_mode"
            )
        episodes = envs.episodes
        device = episodes.device
        super().__init__(device=device, batch_size=torch.Size([envs.num_envs]))
        self._envs = PatchVectorEnv[Episodes, Tensor].from_episodes(episodes, "disabled", "torch")
        self.oracle = envs.oracle
        self._info_types = episodes.info_dtypes | {"is_success": bool, "scored": bool}
        self._info_types |= dict.fromkeys(episodes.get_task_info(), int)

        observation_spec = _convert_space(episodes.observation_space, device)
        if not isinstance(observation_spec, Composite):
            observation_spec = Composite(observation=observation_spec, device=device)
        observation_spec["info"] = Composite(
            {
                name: Unbounded((), device, _INFO_DTYPES[value_type])
                for name, value_type in self._info_types.items()
            },
            device=device,
        )
        flag_spec = Categorical(2, (1,), device, torch.bool)
        flag_specs = dict.fromkeys(("done", "terminated", "truncated"), flag_spec)
        self.observation_spec = self._expand_spec(observation_spec)
        self.action_spec = self._expand_spec(_convert_space(episodes.action_space, device))
        self.reward_spec = self._expand_spec(Unbounded((1,), device, torch.float32))
        self.full_done_spec = self._expand_spec(Composite(flag_specs, device=device))

    def _expand_spec(self, spec: TensorSpec) -> TensorSpec:
        return spec.expand(*self.batch_size, *spec.shape).clone()

    def _set_seed(self, seed: int | None) -> None:
        """Env i gets `seed + i`, as in Gymnasium."""
        if seed is not None:
            count = self._envs.num_envs
            self._envs.episodes.configure(np.arange(count), range(seed, seed + count), None)

    def _reset(
        self,
        tensordict: TensorDictBase | None = None,
        seed: int | list[int | None] | None = None,
        options: Info | None = None,
    ) -> TensorDictBase:
        """`reset(seed=..., options=...)` passes both to the vector env."""
        options = dict(options or {})
        if tensordict is not None and "_reset" in tensordict:
            options["reset_mask"] = tensordict["_reset"].reshape(-1)
        observations, info = self._envs.reset(seed=seed, options=options)
        return self._create_tensordict(observations, info)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        observations, reward, terminated, truncated, info = self._envs.step(tensordict["action"])
        result = self._create_tensordict(observations, info)
        result["reward"] = reward[:, None]
        result["terminated"] = terminated[:, None]
        result["truncated"] = truncated[:, None]
        result["done"] = (terminated | truncated)[:, None]
        return result

    def _create_tensordict(
        self, observations: Tensor | dict[str, Tensor], info: Info
    ) -> TensorDict:
        entries = observations if isinstance(observations, dict) else {"observation": observations}
        single_info = {name: info[name] for name in self._info_types}
        return TensorDict({**entries, "info": single_info}, self.batch_size, self.device)

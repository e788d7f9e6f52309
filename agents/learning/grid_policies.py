"""Policies that `train` has stored for the grid task, and `pretrained`, the one that ships."""

from collections.abc import Generator
from pathlib import Path
from typing import override

import numpy as np
import torch

from patch_env.agents.learning.policy_directory import PolicyDirectory
from patch_env.agents.strategies.grid.network import GridNetwork
from patch_env.agents.strategies.grid.strategy import GridStrategy
from patch_env.agents.strategy import AgentSettings
from patch_env.episodes.grid_history import GridHistory
from patch_env.errors import InputError
from patch_env.spaces.grid import hash_grid_pool

PRETRAINED_DIRECTORY = Path(__file__).parent / "pretrained"


def require_grid_pool(directory: PolicyDirectory) -> None:
    if directory.metadata.space.get("pool_sha256") != hash_grid_pool():
        raise InputError(f"policy {directory.path} was trained on another texture pool")


class GridNetworkPolicy(GridStrategy):
    """Takes the most likely action of a policy from `grid_a2c`."""

    is_deterministic = True

    def __init__(self, directory: PolicyDirectory) -> None:
        require_grid_pool(directory)
        self._directory = directory
        with torch.random.fork_rng(devices=[]):
            self._network = GridNetwork()
        directory.load_weights(self._network)

    @override
    def choose_cells(self, history: GridHistory, rng: np.random.Generator) -> Generator[np.ndarray]:
        return self._network.choose_cells(history, None)

    @override
    def provenance(self) -> AgentSettings:
        return self._directory.get_provenance()


class Pretrained(GridNetworkPolicy):
    """The policy that `make pretrained` trains, by reinforcement learning on the training split."""

    def __init__(self) -> None:
        super().__init__(PolicyDirectory.read(PRETRAINED_DIRECTORY))

"""`grid_a2c`: trains the grid policy by advantage actor-critic, from the env's rewards alone."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from patch_env.agents.learning.learner import LearnerState
from patch_env.agents.learning.metadata import (
    GRID_ALGORITHM,
    EpisodeArguments,
    Hyperparameters,
    Recipe,
)
from patch_env.agents.search import Log
from patch_env.agents.strategies.grid.network import GridNetwork, create_mlp
from patch_env.config import Config
from patch_env.envs.vector import PatchVectorEnv
from patch_env.episodes.config import DEFAULT_MAX_QUERIES
from patch_env.episodes.grid import GridEpisodes
from patch_env.episodes.grid_history import GridHistory
from patch_env.spaces.grid import to_actions

CRITIC_LEARNING_RATE = 0.01
NETWORK_RATE_FACTOR = 0.1
"""The policy's two networks learn at this fraction of its kernel's rate."""

LOG_SCALE_DEVIATION = 0.4
"""The policy sees each episode's margins times a log-normal factor, as if from another victim."""

_STEPS = torch.arange(DEFAULT_MAX_QUERIES)
_REMAINING_FRACTIONS = 1 - _STEPS / DEFAULT_MAX_QUERIES


class GridHyperparameters(Config):
    """`learning_rate` is the kernel's. All rates fall linearly to 0 over the second half."""

    learning_rate: float = Field(default=0.02, gt=0)
    entropy_weight: float = Field(default=0.002, ge=0)
    gae_lambda: float = Field(default=0.7, ge=0, le=1)


def create_grid_recipe(overrides: Hyperparameters) -> Recipe:
    settings = GridHyperparameters(**overrides).to_json_dict()
    return Recipe(algorithm=GRID_ALGORITHM, form=EpisodeArguments(), settings=settings)


class _Rollout(NamedTuple):
    """One episode of each env, as [episodes, queries].

    Attributes:
        observed_margins: as the policy saw them.
        rewards: the env's, in units of the task's range, with the first from its smallest margin.
    """

    cells: Tensor
    observed_margins: Tensor
    rewards: Tensor


class GridLearner:
    """Takes one gradient step after each episode of all envs. It reads no entry unpaid."""

    def __init__(self, recipe: Recipe, envs: PatchVectorEnv[GridEpisodes], task_count: int) -> None:
        self.space_identity = envs.episodes.get_identity()
        self._settings = GridHyperparameters(**recipe.settings)
        self._envs = envs
        self._restored_query_count = 0
        self._rng = np.random.default_rng(np.random.randint(2**31))
        self._policy = policy = GridNetwork()
        self._critic = create_mlp(3, 32, 1)
        # The smallest and the largest margin that training has paid for on each task.
        self._extremes = torch.tensor([[torch.inf], [-torch.inf]]).repeat(1, task_count)
        network_parameters = [*policy.warp.parameters(), *policy.acquisition.parameters()]
        groups = (policy.kernel.parameters(), network_parameters, self._critic.parameters())
        self._optimiser = torch.optim.Adam([{"params": group} for group in groups])

    @property
    def query_count(self) -> int:
        return self._restored_query_count + self._envs.oracle.queries

    def train(self, total_queries: int, on_progress: Callable[[], None], log: Log) -> None:
        self._envs.reset(seed=int(self._rng.integers(2**31)))
        rate = self._settings.learning_rate
        peak_rates = (rate, NETWORK_RATE_FACTOR * rate, CRITIC_LEARNING_RATE)
        while self.query_count + self._envs.num_envs * DEFAULT_MAX_QUERIES <= total_queries:
            on_progress()
            decay = min(1, 2 * (1 - self.query_count / total_queries))
            for group, peak_rate in zip(self._optimiser.param_groups, peak_rates, strict=True):
                group["lr"] = decay * peak_rate
            self._update(self._collect_rollout(), log)

    def _collect_rollout(self) -> _Rollout:
        envs = self._envs
        rows = np.arange(envs.num_envs)
        task_indices = torch.from_numpy(envs.episodes.task_indices.copy())
        scales = self._rng.lognormal(0, LOG_SCALE_DEVIATION, envs.num_envs)
        history = GridHistory(envs.num_envs, DEFAULT_MAX_QUERIES)
        steps = self._policy.choose_cells(history, self._rng)
        rewards = torch.empty(history.margins.shape)
        for step in range(DEFAULT_MAX_QUERIES):
            cells = next(steps)
            _, reward, _, _, info = envs.step(to_actions(cells))
            history.record_queries(rows, cells, scales * info["margin"])
            rewards[:, step] = torch.from_numpy(reward)

        margins = torch.from_numpy(history.margins / scales[:, None]).float()
        smallest, largest = self._extremes
        smallest.scatter_reduce_(0, task_indices, margins.amin(1), "amin")
        largest.scatter_reduce_(0, task_indices, margins.amax(1), "amax")
        rewards[:, 0] -= smallest[task_indices]
        rewards /= (largest - smallest)[task_indices, None].clamp(min=1e-6)
        observed_margins = torch.from_numpy(history.margins).float()
        return _Rollout(torch.from_numpy(history.cells), observed_margins, rewards)

    def _estimate_values(self, rewards: Tensor) -> Tensor:
        """Return the return to come before each step, from the regret that is left by then."""
        gains = rewards / _REMAINING_FRACTIONS
        regrets = 1 - (gains.cumsum(1) - gains)
        features = torch.broadcast_tensors(3 * regrets, 2 * _REMAINING_FRACTIONS, 1 / (1 + _STEPS))
        return self._critic(torch.stack(features, -1))[..., 0] * regrets * _REMAINING_FRACTIONS

    def _update(self, rollout: _Rollout, log: Log) -> None:
        cells, observed_margins, rewards = rollout
        values = self._estimate_values(rewards)
        errors = (rewards + nn.functional.pad(values[:, 1:], (0, 1)) - values).detach()
        advantages = errors @ (self._settings.gae_lambda ** (_STEPS[:, None] - _STEPS).abs()).tril()

        logits = self._policy(cells[:, :-1], observed_margins[:, :-1])
        log_probabilities = logits.log_softmax(2).gather(2, cells[..., None])[..., 0]
        surprisal = (log_probabilities.mean(0) - log_probabilities).detach()
        entropy_bonus = self._settings.entropy_weight * _REMAINING_FRACTIONS * surprisal
        policy_loss = -(log_probabilities * (advantages + entropy_bonus)).sum(1).mean()
        value_loss = (values - (values + advantages).detach()).square().sum(1).mean()
        self._optimiser.zero_grad()
        (policy_loss + value_loss).backward()
        self._optimiser.step()
        log("train/regret", 1 - rewards.sum(1).mean().item())
        log("train/entropy", -log_probabilities.mean().item())

    def get_weights(self) -> Mapping[str, Tensor]:
        return self._policy.state_dict()

    def get_state(self) -> LearnerState:
        return {
            "policy": self._policy.state_dict(),
            "critic": self._critic.state_dict(),
            "optimiser": self._optimiser.state_dict(),
            "extremes": self._extremes,
        }

    def restore_state(self, state: LearnerState, query_count: int) -> None:
        self._policy.load_state_dict(state["policy"])
        self._critic.load_state_dict(state["critic"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._extremes = state["extremes"]
        self._restored_query_count = query_count

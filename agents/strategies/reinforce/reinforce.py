"""`reinforce`, the paper's agent: REINFORCE with a baseline, and a new policy for every search."""

import numpy as np
import torch

from patch_env.agents.presets import Preset
from patch_env.agents.search import Search
from patch_env.agents.strategies.reinforce.policy import LSTMPolicy
from patch_env.agents.strategy import MAX_BATCH_SIZE, Strategy
from patch_env.errors import require_count
from patch_env.inputs.files import Json
from patch_env.objective import Scores
from patch_env.spaces.monochrome import MonochromeSpace

# Early stopping: a search ends after `MAX_STALLED_BATCHES` batches in which the mean reward over
# `SMOOTHING_WINDOW` batches did not exceed its maximum by `MIN_IMPROVEMENT`. The authors' test of
# the second difference would also stop on steady progress, and by chance.
SMOOTHING_WINDOW = 3
MIN_IMPROVEMENT = 1e-4
MAX_STALLED_BATCHES = 8


class Reinforce(Strategy):
    """Takes one policy-gradient step for each batch, with standardised rewards as advantages.

    Args:
        batch: the number of queries in a batch.
        learning_rate: that of Adam.
    """

    def __init__(self, batch: int = 25, learning_rate: float = 0.03) -> None:
        self._batch_size = require_count("batch", batch, MAX_BATCH_SIZE, minimum=2)
        self._learning_rate = learning_rate

    @classmethod
    def get_default_settings(cls, overrides: Json, preset: Preset) -> Json:
        return {"batch": 100} if preset.uses_space(MonochromeSpace) else {}

    def begin(self, search: Search) -> None:
        self._policy = LSTMPolicy(search.sizes.tolist(), int(search.rng.integers(2**63)))
        self._optimiser = torch.optim.Adam(self._policy.parameters(), self._learning_rate)
        self._mean_rewards: list[float] = []
        self._best_smoothed_reward = -np.inf
        self._stalled_batch_count = 0

    def ask(self) -> np.ndarray:
        actions, self._log_probabilities = self._policy.sample(self._batch_size)
        return actions.numpy()

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        rewards = scores.reward
        advantages = (rewards - rewards.mean()) / (rewards.std() + np.finfo(np.float32).eps)
        loss = -(torch.from_numpy(advantages) * self._log_probabilities).mean()
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self.search.log("reinforce/entropy", -self._log_probabilities.mean().item())

        self._mean_rewards.append(rewards.mean())
        smoothed_reward = np.mean(self._mean_rewards[-SMOOTHING_WINDOW:]).item()
        if smoothed_reward > self._best_smoothed_reward + MIN_IMPROVEMENT:
            self._best_smoothed_reward = smoothed_reward
            self._stalled_batch_count = 0
        else:
            self._stalled_batch_count += 1
        self.converged = self._stalled_batch_count >= MAX_STALLED_BATCHES

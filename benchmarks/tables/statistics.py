"""Estimates with stratified bootstrap intervals, after Agarwal et al., NeurIPS 2021."""

from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLE_COUNT = 1000
CONFIDENCE = 0.95


class Estimate[Value](NamedTuple):
    value: Value
    low: Value
    high: Value


class Bootstrap:
    """Resamples the tasks of each victim, and then the seeds of each sampled task.

    Args:
        victim_indices: int [tasks], the strata.
    """

    def __init__(self, victim_indices: np.ndarray, seed_count: int) -> None:
        rng = np.random.default_rng(0)
        strata = [np.flatnonzero(victim_indices == index) for index in np.unique(victim_indices)]
        tasks = np.hstack([rng.choice(part, (RESAMPLE_COUNT, len(part))) for part in strata])
        seeds = rng.integers(seed_count, size=(*tasks.shape, seed_count), dtype=np.int32)
        episodes = tasks.astype(np.int32)[..., None] * seed_count + seeds
        self._episodes = episodes.reshape(RESAMPLE_COUNT, -1)

    @staticmethod
    def _create_estimate(value: np.ndarray, resampled: np.ndarray) -> Estimate[np.ndarray]:
        tail = (1 - CONFIDENCE) / 2
        return Estimate(value, *np.quantile(resampled, [tail, 1 - tail], axis=0))

    def estimate_mean(self, values: np.ndarray) -> Estimate[np.ndarray]:
        """Return the mean [...] of `values` [tasks, seeds, ...]."""
        values = values.reshape(-1, *values.shape[2:]).astype(np.float64)
        counts = (np.bincount(episodes, minlength=len(values)) for episodes in self._episodes)
        resampled = np.array([count @ values for count in counts]) / len(values)
        return self._create_estimate(values.mean(0), resampled)

    def estimate_interquartile_mean(self, values: np.ndarray) -> Estimate[np.ndarray]:
        """Return the mean of the middle half of `values` [tasks, seeds]."""
        values = values.ravel()
        resampled = stats.trim_mean(values[self._episodes], 0.25, axis=1)
        return self._create_estimate(stats.trim_mean(values, 0.25), resampled)


def compute_win_rates(regrets: np.ndarray, other_regrets: np.ndarray) -> np.ndarray:
    """Return [tasks, seeds]: how often an episode beats the other agent's on the same task.

    Both arguments are [tasks, seeds]. A tie counts as half.
    """
    return (1 + np.sign(other_regrets[:, None] - regrets[..., None]).mean(2)) / 2

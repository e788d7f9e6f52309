"""The `Env` adapter: a batch of one episode."""

from typing import Any, cast

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from patch_env.envs.base import EnvBase, Info
from patch_env.episodes.batch import Episodes, Observations
from patch_env.episodes.placement import PlacementEpisodes

_ROWS = np.array([0])


def select_row(observations: Observations, row: int) -> Observations:
    if isinstance(observations, dict):
        return {name: values[row] for name, values in observations.items()}
    return observations[row]


def create_info(episodes: Episodes, values: dict[str, np.ndarray]) -> Info:
    """Return the first row's `info`. Without a query `values` is empty, and the scores are zero."""
    if values:
        info = {name: array.item() for name, array in values.items()}
    else:
        info = {name: dtype() for name, dtype in episodes.info_dtypes.items()}
    info["is_success"] = info["success"]  # Stable-Baselines3 reads this key.
    info["scored"] = bool(values)
    for name, indices in episodes.get_task_info().items():
        info[name] = indices.item(0)
    return info


class PatchEnv[E: Episodes](EnvBase, gymnasium.Env):
    """One episode at a time. docs/environments.md describes the arguments that all envs share.

    Attributes:
        oracle: the query counts and the best results, which no reset clears.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, **arguments: Any) -> None:
        validated = self.arguments_type(**arguments)
        self.episodes = cast(E, validated.build_episodes())
        self.oracle = self.episodes.oracle
        self.render_mode = validated.render_mode
        self.action_space = self.episodes.action_space
        self.observation_space = self.episodes.observation_space

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observations, Info]:
        """Sample a task. `options={"index": i}` pins task i, until another index or None."""
        super().reset(seed=seed)
        self.episodes.configure(_ROWS, [seed], options)
        self.episodes.reset(_ROWS)
        return select_row(self.episodes.observe(_ROWS), 0), create_info(self.episodes, {})

    def step(self, action: ArrayLike) -> tuple[Observations, float, bool, bool, Info]:
        reward, terminated, truncated, _, values = self.episodes.step(_ROWS, action)
        observation = select_row(self.episodes.observe(_ROWS), 0)
        info = create_info(self.episodes, values)
        return observation, reward.item(), terminated.item(), truncated.item(), info

    def render(self) -> np.ndarray | None:
        return self.episodes.render(0) if self.render_mode else None


class PlacementEnv(PatchEnv[PlacementEpisodes]):
    def commit(self, action: ArrayLike, index: int | None = None) -> None:
        """Make the patches of `action` part of task `index`'s image, by default the current one."""
        self.episodes.commit(action, index)

    def action_masks(self) -> np.ndarray:
        return self.episodes.action_masks()[0]

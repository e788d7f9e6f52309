"""Gradient ascent on `LaVAN-v0`: the published update rule, and a faster one."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Self

import numpy as np

from patch_env.agents.presets import Preset
from patch_env.agents.search import GradientSearch, Proposals, Search, start_episode
from patch_env.agents.strategy import AgentSettings, Strategy
from patch_env.errors import InputError, require_choice
from patch_env.spaces.mask import MaskSpace

STEP_SIZE_SCALE = 1.4
MAX_STEP_SIZE = 0.5


class PublishedRule:
    """Adds `step_size` times the raw gradient of (target logit - source logit) to the patch."""

    objective = "logits"
    default_step_size = 0.3

    def __init__(self, step_size: float) -> None:
        self._step_size = step_size

    def compute_update(self, patch: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self._step_size * gradient


class MomentumRule:
    """Takes softened sign steps along a moving average of the gradient of the log-odds.

    The step size decays linearly to zero within a cycle, and each cycle is three times as long as
    the last. Without these restarts, hard images stay in a poor local optimum.
    """

    objective = "log_odds"
    default_step_size = 0.11
    momentum = 0.8

    def __init__(self, step_size: float, cycle_length: int = 60) -> None:
        self._step_size = step_size
        self._cycle_length = cycle_length
        self._cycle_step = 0
        self._velocity = np.zeros(1)

    @classmethod
    def create_for_cycle(cls, cycle_length: int) -> Self:
        """Return a rule for one cycle. A short one needs long steps to reach the pixels' bounds."""
        return cls(min(MAX_STEP_SIZE, STEP_SIZE_SCALE / math.sqrt(cycle_length)), cycle_length)

    def compute_update(self, patch: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if self._cycle_step == self._cycle_length:
            self._cycle_step = 0
            self._cycle_length *= 3
        step_size = self._step_size * (1 - self._cycle_step / self._cycle_length)
        self._cycle_step += 1
        normalized_gradient = gradient / _compute_mean_magnitude(gradient)
        self._velocity = self.momentum * self._velocity + normalized_gradient
        # Pixels that are clipped at a bound would distort the scale of the others.
        is_movable = np.where(self._velocity > 0, patch < 1, patch > 0)
        scale = _compute_mean_magnitude(self._velocity[is_movable])
        return step_size * np.tanh(self._velocity / scale)


def _compute_mean_magnitude(values: np.ndarray) -> float:
    return np.abs(values).sum() / max(1, values.size) + 1e-30


RULES: dict[str, type[MomentumRule | PublishedRule]] = {
    "momentum": MomentumRule,
    "published": PublishedRule,
}


class Lavan(Strategy):
    """Continues past its first success, until the env's `confidence` is reached.

    Args:
        position: the patch's fixed (row, column). By default that of the env.
    """

    spaces = (MaskSpace,)
    search: GradientSearch

    def __init__(
        self,
        rule: str = "momentum",
        step: float | None = None,
        position: Sequence[int] | None = None,
    ) -> None:
        require_choice("rule", rule, RULES)
        if step is not None and not (isinstance(step, Real) and step > 0):
            raise InputError(f"step must be a positive number; got {step!r}")
        self._rule_type = RULES[rule]
        self._step_size = step or self._rule_type.default_step_size

    @classmethod
    def get_default_settings(cls, settings: AgentSettings, preset: Preset) -> AgentSettings:
        return {"step": RULES.get(str(settings.get("rule")), MomentumRule).default_step_size}

    @classmethod
    def get_env_arguments(cls, settings: AgentSettings) -> AgentSettings:
        return {"position": settings.get("position")}

    def propose(self, search: Search) -> Proposals:
        assert isinstance(search, GradientSearch)
        self._rule = self._rule_type(self._step_size)
        yield from start_episode(search, self._rule.objective)
        yield from super().propose(search)

    def ask(self) -> np.ndarray:
        return self._rule.compute_update(self.search.patch, self.search.gradient).clip(-1, 1)

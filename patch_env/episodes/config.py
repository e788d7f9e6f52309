"""The settings that determine an episode's steps, actions and observations."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from patch_env.config import Config, Count, validate_count
from patch_env.errors import InputError

MAX_PATCHES = 256
DEFAULT_MAX_QUERIES = 32
"""The default length of an attack episode."""


PatchCount = Annotated[int, validate_count(maximum=MAX_PATCHES)]


class EpisodeConfig(Config):
    """For envs that place patches. docs/environments.md describes the fields."""

    patches: PatchCount = 1
    step: Literal["patch", "coordinate", "all"] = "patch"
    action: Literal["discrete", "continuous"] = "discrete"
    observation: Literal["vector", "image", "dict"] = "vector"
    stop_at_success: bool = False
    episode: Literal["query", "attack"] = "query"
    max_queries: Count | None = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.stop_at_success and self.step == "all":
            raise InputError("stop_at_success queries after each patch, so step must not be 'all'")
        if self.episode == "attack" and (self.step != "patch" or self.stop_at_success):
            raise InputError("episode='attack' needs step='patch', and no stop_at_success")
        if self.episode == "query" and self.max_queries is not None:
            raise InputError("max_queries needs episode='attack'; budget limits a task's queries")
        return self


class LavanConfig(Config):
    """For `LaVAN-v0`, whose docstring describes the fields."""

    domain: Literal["image", "network"] = "image"
    gradient: Literal["logits", "log_odds"] = "logits"
    confidence: float = 0.9
    max_steps: Count = 1000

    @model_validator(mode="after")
    def _check_confidence(self) -> Self:
        if not 0 < self.confidence <= 1:
            raise InputError(f"confidence must be above 0 and at most 1; got {self.confidence!r}")
        return self


def copy_config[C: Config](config_type: type[C], source: Config, **changes: object) -> C:
    """Return a validated `config_type` with its fields taken from `source`, then `changes`."""
    values = {name: getattr(source, name) for name in config_type.model_fields}
    return config_type(**values | changes)

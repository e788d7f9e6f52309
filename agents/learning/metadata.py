"""The schema of `policy.json`. Field names are its keys, so renaming one changes the format."""

from typing import Any

from pydantic import JsonValue, NonNegativeInt

from patch_env.config import Config

PRIOR_ALGORITHM = "learned"
"""It trains the `learned` agent's prior."""

GRID_ALGORITHM = "grid_a2c"
"""It trains the grid policy on a table. All other algorithms are Stable-Baselines3's."""

Hyperparameters = dict[str, Any]
"""Keyword arguments of an algorithm, which validates them itself."""

SpaceIdentity = dict[str, Any]
"""Everything that a policy's inputs and outputs depend on. Each patch space defines its keys."""


class EpisodeArguments(Config):
    """The env arguments that shape a policy's episodes. None keeps the preset's value."""

    episode: str | None = None
    step: str | None = None
    observation: str | None = None
    action: str | None = None
    max_queries: int | None = None
    stop_at_success: bool | None = None

    def to_keywords(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Recipe(Config):
    """How a policy is constructed and trained."""

    algorithm: str
    form: EpisodeArguments
    settings: Hyperparameters

    @property
    def observation(self) -> str:
        return self.form.observation or "vector"


class TrainingMetadata(Config):
    """What a policy was trained on. Format 1 lacks the fields that default to None.

    Attributes:
        victim: the first victim's name, with its defences.
        dictionary: the texture dictionary's description, if the preset has textures.
        victims: each victim's architecture fingerprint, by name.
        tasks: the number of training tasks.
        tasks_sha256, held_back_sha256: of the names and classes of the training tasks, and of
            the held-out tasks.
        queries: the number of queries trained on.
    """

    victim: str
    preset: str
    targeted: bool | None = None
    seed: int | None
    dictionary: dict[str, Any] | None
    pool_seed: int | None
    precision: str | None = None
    feedback: str | None = None
    victim_arguments: dict[str, JsonValue] | None = None
    victims: dict[str, str | None] | None = None
    weights_sha256: list[str | None] | None = None
    tasks: int
    tasks_sha256: str | None = None
    held_back_sha256: str | None = None
    envs: int | None = None
    queries: NonNegativeInt


class PolicyMetadata(Config):
    space: SpaceIdentity
    recipe: Recipe
    training: TrainingMetadata

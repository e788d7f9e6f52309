"""The interface between the training loop and a learning algorithm."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from patch_env.agents.learning.metadata import SpaceIdentity
from patch_env.agents.search import Log

LearnerState = dict[str, Any]
"""Nested tensors and primitive values, as `torch.load(weights_only=True)` reads them."""


class Learner(Protocol):
    """Trains one policy on its envs.

    Attributes:
        space_identity: everything that the policy's inputs and outputs depend on.
    """

    space_identity: SpaceIdentity

    @property
    def query_count(self) -> int:
        """The queries trained on, including redraws and those before a resume."""

    def train(self, total_queries: int, on_progress: Callable[[], None], log: Log) -> None:
        """Train while `query_count` stays within `total_queries`.

        Args:
            on_progress: called before each batch of queries, where a checkpoint is consistent.
        """

    def get_weights(self) -> Mapping[str, Tensor]:
        """Return the policy's state dict."""

    def get_state(self) -> LearnerState:
        """Return what a resume needs, including the weights and the optimiser."""

    def restore_state(self, state: LearnerState, query_count: int) -> None:
        """Resume from a result of `get_state` that was taken after `query_count` queries."""

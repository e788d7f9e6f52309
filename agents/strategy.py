"""The base of every agent: batched ask and tell."""

from typing import Any, ClassVar

import numpy as np

from patch_env.agents.presets import Preset
from patch_env.agents.search import Proposals, Search, run_proposals
from patch_env.episodes.requests import run_steps
from patch_env.errors import InputError
from patch_env.objective import Scores
from patch_env.spaces.space import PatchSpace

MAX_BATCH_SIZE = 10_000

AgentSettings = dict[str, Any]
"""JSON values by name. Each strategy defines its own keys."""


class Strategy:
    """Proposes actions and learns from their scores. It never holds the victim.

    Override `ask`, and usually `begin` and `tell`. One object serves all searches of an attack.

    Attributes:
        spaces: the kinds of patch that it can search. By default any that is not `is_large`.
        places_all_patches: if set, it gets one search for the whole attack, and nothing is
            committed for it.
        uses_textures: if set, it may read the dictionary in the pixel space too.
        has_single_queries: if set, each of its batches is one query.
        preset: the one to take if the user names none.
        surrogate_names: the models that it needs as `search.surrogates`.
        search: the current search.
        converged: set it to end the current search early.
    """

    spaces: ClassVar[tuple[type, ...]] = ()
    places_all_patches: ClassVar[bool] = False
    uses_textures: ClassVar[bool] = False
    has_single_queries: ClassVar[bool] = False
    preset: ClassVar[str | None] = None
    surrogate_names: tuple[str, ...] = ()
    search: Search
    converged = False

    @classmethod
    def supports_preset(cls, preset: Preset) -> bool:
        """Whether it can search the preset's patch space."""
        space = preset.env.space_type
        is_small = issubclass(space, PatchSpace) and not space.is_large
        return preset.uses_space(*cls.spaces) if cls.spaces else is_small

    @classmethod
    def get_default_settings(cls, settings: AgentSettings, preset: Preset) -> AgentSettings:
        """Return defaults of the constructor that depend on the user's `settings` or `preset`."""
        return {}

    def get_attack_defaults(self) -> AgentSettings:
        """Return the `dictionary` and `pool_seed` that it was trained with, as their defaults."""
        return {}

    @classmethod
    def get_env_arguments(cls, settings: AgentSettings) -> AgentSettings:
        """Return those of its `settings` that are arguments of the preset's env."""
        return {}

    def provenance(self) -> AgentSettings:
        """Return what identifies it besides its name and settings, for `run.json`."""
        return {}

    def begin(self, search: Search) -> None:
        """Prepare for a new search, in which the scores of earlier ones are no longer valid."""

    def ask(self) -> np.ndarray:
        """Return int [batch, len(search.sizes)]. Each row costs a query."""
        raise NotImplementedError

    def tell(self, actions: np.ndarray, scores: Scores) -> None:
        """Receive the scores of the last `ask`, unless the budget truncated that batch."""

    def propose(self, search: Search) -> Proposals:
        """Yield batches of actions and receive their scores, until the search ends.

        The default calls `begin`, `ask` and `tell`. Override it in their place to write a search
        as one generator, which must return once `search.over`.
        """
        self.search = search
        self.converged = False
        self.begin(search)
        while not (search.over or self.converged):
            actions = np.asarray(self.ask())
            remaining_queries = search.left
            if actions.ndim != 2 or not len(actions):
                raise InputError(
                    f"agent {type(self).__name__}.ask() must return actions of shape "
                    f"(batch, {len(search.sizes)}); got {actions.shape}"
                )
            scores = yield actions[:remaining_queries]
            if len(actions) <= remaining_queries:
                self.tell(actions, scores)

    def run(self, search: Search) -> None:
        """Run one search to its end. Override it to step `search.envs` until `search.over`."""
        run_steps(run_proposals(search, self.propose(search)))

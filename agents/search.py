"""One search: everything that a strategy may know and do."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from torch import Tensor

from patch_env.agents.presets import Preset
from patch_env.agents.stalling import StallDetector
from patch_env.envs.vector import PatchVectorEnv, PlacementVectorEnv
from patch_env.episodes.batch import Episodes
from patch_env.episodes.lavan import LavanEpisodes
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.episodes.requests import Request, Steps, run_steps
from patch_env.errors import InputError, require_count
from patch_env.objective import UNTARGETED, Scores
from patch_env.oracle.oracle import Oracle
from patch_env.patches import Patches
from patch_env.spaces.texture import TextureSpace

if TYPE_CHECKING:
    from patch_env.agents.surrogates import SurrogateEnsemble

Log = Callable[[str, float], None]

Proposals = Generator[np.ndarray | Request[Any], Any]
"""Yields actions in the shapes that `Search.evaluate` takes, and is sent their `Scores`.

A built-in strategy may also yield a request, and is sent its reply.
"""

MAX_STALLED_QUERIES = 250
"""A search that another can follow ends after this many queries without a new best result."""

_ONLY_ROW = np.zeros(1, np.int64)


class QueryAccess(Protocol):
    """An attack's `VictimAccess`, or a table's."""

    def query(self, patches: Patches) -> Steps[Scores]:
        """Spend one query on each row of `patches`, or none if that would exceed the budget."""


@dataclass(frozen=True)
class SearchContext:
    """What all searches of one attack have in common. Black-box strategies never receive it.

    Attributes:
        oracle: has the attack's task at index 0.
        texture_space: where the strategy may crop textures from, if it uses any.
        has_pixels: false on a table.
    """

    oracle: Oracle
    victim_access: QueryAccess
    episodes: Episodes
    preset: Preset
    rng: np.random.Generator
    log: Log
    texture_space: TextureSpace | None
    has_pixels: bool = True
    surrogates: SurrogateEnsemble | None = None

    def decode_actions(self, actions: np.ndarray) -> Patches:
        """Validate and decode `actions`, in the shapes that `Search.evaluate` takes."""
        episodes = self.episodes
        if not isinstance(episodes, PlacementEpisodes):
            raise InputError(f"preset {self.preset.name} has no integer actions")
        actions = np.asarray(actions)
        patch_count = episodes.config.patches
        if actions.ndim == 3:
            max_count = self.preset.rounds * patch_count - len(episodes.oracle.ledger().committed)
            patch_count = require_count("an action's patches", actions.shape[1], max_count)
        patch_actions = episodes.read_patch_actions(actions, patch_count)
        goals = self.oracle.task_set.goals.repeat(len(actions), 0)
        # One upload for all merged attacks costs less than calls to the device for each of them.
        return episodes.decode(patch_actions, goals, on_host=True)


class Search:
    """A search for the patches of one episode of the preset's env.

    No public attribute leads to the victim or a clean prediction, or can change a query count.

    Args:
        remaining_rounds: this search and those that may follow, which divide the budget equally.

    Attributes:
        space: the `PatchSpace`, with the `fields` and `sizes` of one patch. LaVAN has none.
        sizes: int [numbers], how many values each number of an action can take.
        most_patches: the maximum number of patches on the image.
        committed: how many patches earlier searches have committed.
        placed: int [committed, numbers], their actions.
        is_first, is_last: whether the attack starts with it, and whether no patch can follow.
        preset_name: as `run.json` stores it.
        feedback: what scores reveal: "scores", "top5" or "label".
        rng: a generator that the attack has seeded.
        log: `log(name, value)` adds a point to the attack's TensorBoard log, if it has one.
    """

    def __init__(self, context: SearchContext, remaining_rounds: int) -> None:
        episodes = context.episodes
        self._context = context
        self._ledger = ledger = episodes.oracle.ledger()
        self._start_count = ledger.queries
        query_limit = math.ceil(context.oracle.count_remaining_queries(0) / remaining_rounds)
        self._end_count = ledger.queries + query_limit
        self.preset_name = context.preset.name
        self.rng = context.rng
        self.log = context.log
        self.targeted = ledger.target != UNTARGETED
        self.is_first = not ledger.queries
        self.is_last = remaining_rounds == 1
        self.committed = len(ledger.committed)
        self.feedback = episodes.oracle.feedback
        stall_queries = context.preset.stall_queries
        if stall_queries and self.is_first and self.feedback != "label":
            context.oracle.observers.append(StallDetector(context.oracle, stall_queries))
        if isinstance(episodes, PlacementEpisodes):
            self.space = episodes.space
            self.sizes = episodes.play.action_reader.sizes.copy()
            self.most_patches = context.preset.rounds * episodes.config.patches
            actions = [commit.actions for commit in ledger.committed if commit.actions is not None]
            self.placed = np.reshape(actions, (-1, len(self.sizes))).astype(np.int64)

    @property
    def spent(self) -> int:
        """The queries that this search has made."""
        return self._ledger.queries - self._start_count

    @property
    def left(self) -> int:
        """The queries that this search may still make."""
        # A stall reduces the oracle's budget.
        end_count = min(self._end_count, self._context.oracle.budget or self._end_count)
        return max(0, end_count - self._ledger.queries)

    @property
    def over(self) -> bool:
        """Whether it must end: out of queries, stalled, or at a success that it need not shrink."""
        best_results = self._context.oracle.best_results
        if not self.left or (best_results.success[0] and not self._context.preset.shrinks):
            return True
        last_improvement = max(best_results.query.item(0), self._start_count)
        return not self.is_last and self._ledger.queries - last_improvement >= MAX_STALLED_QUERIES

    @property
    def image(self) -> Tensor:
        """uint8 [3, height, width]: a copy of the image, with its committed patches."""
        if not self._context.has_pixels:
            raise InputError("a table has no pixels, so search.image is not available on it")
        return self._context.episodes.oracle.get_canvas(0).pixels

    @property
    def texture_space(self) -> TextureSpace:
        """`space` or, for a pixel strategy that `uses_textures`, textures of its patch's size."""
        if self._context.texture_space is None:
            raise InputError("this search has no textures: set uses_textures on the strategy")
        return self._context.texture_space

    @property
    def textures(self) -> Tensor:
        """uint8 [count, 3, height, width], on the CPU: what patches are cropped from."""
        return self.texture_space.get_textures(self._ledger.goal).cpu()

    def get_texture_pixels(self, actions: np.ndarray) -> np.ndarray:
        """Return [batch, 3 * side * side]: the pixels of texture actions. This costs no query."""
        goals = np.tile(self._ledger.goal, (len(actions), 1))
        return self.texture_space.decode(actions[:, None], goals).fills.flatten(1).cpu().numpy()

    @property
    def surrogates(self) -> SurrogateEnsemble:
        """The models of the strategy's `surrogate_names`, but none of the victim's architecture."""
        if self._context.surrogates is None:
            raise InputError("this search has no surrogate models: set the agent's surrogate_names")
        return self._context.surrogates

    def get_surrogate_target(self) -> int | None:
        """Return the target's index in the classes of `surrogates`, or None if untargeted."""
        if not self.targeted:
            return None
        return self.surrogates.map_target(
            self._ledger.target, self._context.oracle.task_set.classes
        )

    def score_to_climb(self, scores: Scores) -> np.ndarray:
        """Return ln p(target) or, if untargeted, the margin, which never saturates."""
        return scores.log_score if self.targeted else scores.margin

    def random(self, count: int) -> np.ndarray:
        """Return `count` uniform random actions."""
        return self.rng.integers(self.sizes, size=(count, len(self.sizes)))

    def envs(
        self, count: int, autoreset_mode: str = "same_step", **settings: object
    ) -> PatchVectorEnv:
        """Return a vector env on this search's task, for agents that step one themselves."""
        episodes = self._context.episodes.create_batch(count, **settings)
        envs: PatchVectorEnv
        if isinstance(episodes, PlacementEpisodes):
            envs = PlacementVectorEnv.from_episodes(episodes, autoreset_mode)
        else:
            envs = PatchVectorEnv.from_episodes(episodes, autoreset_mode)
        # Spawning draws nothing from `rng`.
        batch_seed, single_seed = self.rng.spawn(1)[0].integers(2**31, size=2).tolist()
        envs.action_space.seed(batch_seed)
        envs.single_action_space.seed(single_seed)
        return envs

    def evaluate(self, actions: np.ndarray) -> Scores:
        """Spend one query on each row of `actions`, int [batch, numbers].

        A strategy that `places_all_patches` may pass [batch, patches, numbers of one patch].
        """
        return run_steps(self._query(actions))

    def _query(self, actions: np.ndarray) -> Steps[Scores]:
        return self._context.victim_access.query(self._context.decode_actions(actions))


class GradientSearch(Search):
    """A white-box search, in which each action is a change to the pixels of one `LaVAN-v0` patch.

    Attributes:
        patch, gradient: float32 [1, pixels], the current observation.
    """

    _has_ended = False

    def _start_episode(self, gradient: str) -> Steps[None]:
        episodes = self._context.episodes.create_batch(1, gradient=gradient, max_steps=self.left)
        assert isinstance(episodes, LavanEpisodes)
        self._episodes = episodes
        yield from episodes.restart_deferred(_ONLY_ROW)
        self._read_observation()

    @property
    def over(self) -> bool:
        """Once an episode has started, it continues past a success until the env ends it."""
        return (self._has_ended or not self.left) if hasattr(self, "patch") else super().over

    def _query(self, actions: np.ndarray) -> Steps[Scores]:
        """Spend one query and one gradient call on adding `actions` [1, pixels] to the patch."""
        transition = yield from self._episodes.advance_deferred(_ONLY_ROW, actions)
        self._read_observation()
        self._has_ended = bool(transition.terminated[0] or transition.truncated[0])
        values = transition.info | {"reward": transition.reward}
        return Scores(*(values[field.name] for field in fields(Scores)))

    def _read_observation(self) -> None:
        observation = self._episodes.observe(_ONLY_ROW)
        self.patch = observation["patch"]
        self.gradient = observation["gradient"]


# These are not methods, since their requests lead to the victim.


def get_context(search: Search) -> SearchContext:
    """Return what a white-box strategy creates its `WhiteBoxAccess` from."""
    return search._context


def start_episode(search: GradientSearch, gradient: str) -> Steps[None]:
    """Start from a black patch. `gradient` names the objective, as the env's argument does."""
    return search._start_episode(gradient)


def run_proposals(search: Search, proposals: Proposals) -> Steps[None]:
    """Run `proposals` to its end: evaluate its actions, and pass on its requests."""
    reply = None
    while True:
        try:
            proposal = proposals.send(reply)
        except StopIteration:
            return
        if isinstance(proposal, Request):
            reply = yield proposal
        else:
            reply = yield from search._query(proposal)

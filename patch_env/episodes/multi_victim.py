"""Episodes whose resets draw a victim too: a router over one batch of episodes for each victim."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from patch_env.episodes.actions import require_actions_in_space, to_action_array
from patch_env.episodes.batch import Episodes, Observations, Transition, read_pinned_indices
from patch_env.episodes.placement import PlacementEpisodes, get_common_task
from patch_env.episodes.sampler import UNPINNED
from patch_env.errors import InputError
from patch_env.oracle.multi_victim_view import MultiVictimOracleView

_FIRST_MEMBER_ATTRIBUTES = frozenset({"config", "get_identity", "play", "shape", "space"})
"""These describe the episodes' form, which the members have in common."""

_VICTIM_STREAM = 1
"""Extends a row's seed, so that its victims are independent of its tasks."""


def _merge_rows(parts: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> np.ndarray:
    """Return the rows of all `parts`, in the order of their `positions`."""
    return np.concatenate(parts)[np.concatenate(positions).argsort()]


class MultiVictimEpisodes:
    """What an adapter needs of `Episodes`. Each row runs in the member of its current victim.

    So every victim keeps its own preprocessing, clean predictions, feedback and budgets.

    Args:
        members: one for each victim, with equal counts, tasks and spaces.

    Attributes:
        victim_indices: int [count], each row's victim.
    """

    def __init__(self, members: Sequence[Episodes]) -> None:
        self._members = list(members)
        first = members[0]
        self.count = first.count
        self.device = first.device
        self.action_space = first.action_space
        self.observation_space = first.observation_space
        self.info_dtypes = first.info_dtypes
        self.oracle = MultiVictimOracleView([member.oracle for member in members])
        self.task_indices = np.zeros(self.count, np.int64)
        self.victim_indices = np.zeros(self.count, np.int64)
        self._pinned_victims = np.full(self.count, UNPINNED)
        self._last_scored_victims = np.full(self.count, UNPINNED)
        self._generators: dict[int, np.random.Generator] = {}

    @classmethod
    def from_members(cls, members: Sequence[Episodes]) -> Self:
        """Route between `members`, which all take the actions of the first from now on."""
        first, *others = members
        aligned = [first, *(member.match_actions(first) for member in others)]
        for victim_index, member in enumerate(aligned):
            spaces = (member.action_space, member.observation_space)
            if spaces != (first.action_space, first.observation_space):
                raise InputError(
                    f"victim[{victim_index}] and victim[0] have different input sizes, at which "
                    "this env's actions differ in more than positions. Give the patch's size in "
                    "pixels, or both victims one size, as in Victim(model, size=...)"
                )
        return cls(aligned)

    def __getattr__(self, name: str) -> Any:
        if name not in _FIRST_MEMBER_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._members[0], name)

    def create_batch(self, count: int, **changes: object) -> Self:
        return type(self)([member.create_batch(count, **changes) for member in self._members])

    def get_task_info(self) -> dict[str, np.ndarray]:
        return {"index": self.task_indices.copy(), "victim_index": self.victim_indices.copy()}

    def _group_rows(self, rows: np.ndarray) -> Iterator[tuple[Episodes, np.ndarray]]:
        """Yield each member that has some of `rows`, with their positions in `rows`."""
        victim_indices = self.victim_indices[rows]
        for victim_index in np.unique(victim_indices).tolist():
            yield self._members[victim_index], np.flatnonzero(victim_indices == victim_index)

    def configure(
        self, rows: np.ndarray, seeds: Sequence[int | None], options: Mapping[str, ArrayLike] | None
    ) -> None:
        """Apply the arguments of a reset. The option `victim_index` pins victims."""
        options = dict(options or {})
        if unknown := options.keys() - {"index", "victim_index"}:
            raise InputError(
                f"options may hold only 'index' and 'victim_index'; got {sorted(unknown)}"
            )
        if "victim_index" in options:
            values = options.pop("victim_index")
            indices = read_pinned_indices("victim_index", values, len(self._members), self.count)
            self._pinned_victims[rows] = indices[rows]
        for member in self._members:
            member.configure(rows, seeds, options)
        for row, seed in zip(rows.tolist(), seeds, strict=True):
            if seed is not None:
                self._generators[row] = np.random.default_rng([seed, _VICTIM_STREAM])

    def _draw_priorities(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, victims]: random positive values, or 0 where a row excludes a victim."""
        victim_count = len(self._members)
        for row in set(rows.tolist()) - self._generators.keys():
            self._generators[row] = np.random.default_rng()
        priorities = [1 + self._generators[row].random(victim_count) for row in rows.tolist()]
        is_allowed = np.stack([member.can_attack(rows) for member in self._members], axis=1)
        is_allowed[~is_allowed.any(1)] = True  # As with one victim, a pinned task is always taken.
        pinned_victims = self._pinned_victims[rows]
        is_pinned = pinned_victims != UNPINNED
        is_allowed[is_pinned] = pinned_victims[is_pinned, None] == np.arange(victim_count)
        return np.reshape(priorities, is_allowed.shape) * is_allowed

    def reset(self, rows: np.ndarray) -> None:
        """Draw a victim for each of `rows`, and then one of that victim's tasks."""
        priorities = self._draw_priorities(rows)
        while len(rows):
            for member in self._members:
                member.stop(rows)
            self.victim_indices[rows] = priorities.argmax(1)
            priorities[np.arange(len(rows)), self.victim_indices[rows]] = 0
            needs_retry = np.zeros(len(rows), bool)
            for member, positions in self._group_rows(rows):
                self._reset_member(member, rows[positions])
                needs_retry[positions] = member.find_unaffordable(rows[positions])
            # A victim whose budgets are spent passes its rows on, while they have another.
            needs_retry &= priorities.any(1)
            rows = rows[needs_retry]
            priorities = priorities[needs_retry]

    def _reset_member(self, member: Episodes, rows: np.ndarray) -> None:
        try:
            member.reset(rows)
        except InputError as error:
            raise InputError(f"victim[{self._members.index(member)}]: {error}") from error
        self.task_indices[rows] = member.task_indices[rows]

    def step(self, rows: np.ndarray, actions: ArrayLike) -> Transition:
        """Advance each of `rows`, with one batch of queries for each victim."""
        shape = (len(rows), *(self.action_space.shape or ()))
        actions = to_action_array(actions, shape, self.action_space)
        groups = list(self._group_rows(rows))
        if len(groups) > 1:  # No victim is charged for a step that another one rejects.
            require_actions_in_space(actions, self.action_space)
            for member, positions in groups:
                member.require_running(rows[positions])
                member.require_budget(rows[positions])
        transitions = [
            member.step(rows[positions], actions[positions]) for member, positions in groups
        ]
        transition = _merge_transitions(transitions, [positions for _, positions in groups])
        if len(scored_rows := rows[transition.is_scored]):
            self._last_scored_victims[scored_rows] = self.victim_indices[scored_rows]
            self.oracle.last_victim_index = self.victim_indices.item(scored_rows[-1])
        return transition

    def observe(self, rows: np.ndarray) -> Observations:
        groups = list(self._group_rows(rows))
        parts: list[Any] = [member.observe(rows[positions]) for member, positions in groups]
        positions = [positions for _, positions in groups]
        if isinstance(parts[0], dict):
            return {key: _merge_rows([part[key] for part in parts], positions) for key in parts[0]}
        return _merge_rows(parts, positions)

    def observe_on_device(self, rows: np.ndarray) -> Observations:
        """The victims may be on different devices, so their observations are merged on the host."""
        return self.observe(rows)

    def render(self, row: int) -> np.ndarray:
        """Return the row's last scored image, at the first victim's size, as a video needs."""
        victim_index = self._last_scored_victims[row]
        if victim_index == UNPINNED:
            victim_index = self.victim_indices[row]
        frame = Image.fromarray(self._members[victim_index].render(row))
        height, width = self._members[0].image_size
        return np.array(frame.resize((width, height)))

    def _get_placement_members(self) -> list[PlacementEpisodes]:
        return [member for member in self._members if isinstance(member, PlacementEpisodes)]

    def action_masks(self) -> np.ndarray:
        masks = np.stack([member.action_masks() for member in self._get_placement_members()])
        return masks[self.victim_indices, np.arange(self.count)]

    def commit(self, action: ArrayLike, index: int | None) -> None:
        """Make the patches of `action` part of task `index`, on every victim."""
        index = get_common_task(self.task_indices) if index is None else index
        for member in self._get_placement_members():
            member.commit(action, index)


def _merge_transitions(
    transitions: Sequence[Transition], positions: Sequence[np.ndarray]
) -> Transition:
    """Return the transition of all rows. `positions` has those of each transition's rows."""
    scored = [
        (transition.info, row_positions[transition.is_scored])
        for transition, row_positions in zip(transitions, positions, strict=True)
        if transition.info
    ]
    info = {}
    if scored:
        infos, scored_positions = zip(*scored, strict=True)
        info = {
            key: _merge_rows([part[key] for part in infos], scored_positions) for key in infos[0]
        }
    reward, terminated, truncated, is_scored = (
        _merge_rows([getattr(transition, name) for transition in transitions], positions)
        for name in ("reward", "terminated", "truncated", "is_scored")
    )
    return Transition(reward, terminated, truncated, is_scored, info)

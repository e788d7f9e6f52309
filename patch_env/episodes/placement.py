"""Episodes that place patches from a patch space."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from patch_env.boxes import compute_bounding_box
from patch_env.episodes.actions import ActionReader
from patch_env.episodes.batch import Episodes, MixedObservations, Observations, Transition
from patch_env.episodes.config import EpisodeConfig, copy_config
from patch_env.episodes.dynamics import EpisodeDynamics
from patch_env.episodes.observations import Observer
from patch_env.episodes.one_query import QueryDynamics
from patch_env.episodes.whole_attack import AttackDynamics
from patch_env.errors import InputError
from patch_env.indexing import assign_object
from patch_env.objective import SCORE_INFO_DTYPES, Goal, Scores
from patch_env.oracle.oracle import Oracle
from patch_env.patches import CPU, Canvas, Patches, paint_canvases
from patch_env.spaces.rescaling import RescaledSpace, can_rescale_actions
from patch_env.spaces.space import PatchRecord, PatchSpace, SpaceIdentity


class _ScoredBatch(NamedTuple):
    """What `render` needs to repaint the candidates of one step."""

    rows: np.ndarray
    task_indices: np.ndarray
    commit_counts: np.ndarray
    patches: Patches


def get_common_task(task_indices: np.ndarray) -> int:
    """Return the one task that all rows are on, which a commit applies to by default."""
    index = task_indices.item(0)
    if (task_indices != index).any():
        raise InputError("the envs are on different tasks, so commit needs the task's index")
    return index


class PlacementEpisodes(Episodes):
    """Decodes integer actions into patches, and queries the oracle with them.

    Attributes:
        play: the dynamics, which decide when an episode queries and what it earns.
    """

    def __init__(
        self, oracle: Oracle, space: PatchSpace, config: EpisodeConfig, count: int = 1
    ) -> None:
        super().__init__(oracle, count, config.patches * len(space.sizes))
        self.space = space
        self._host_space = space.copy_to_host()
        self.config = config
        self.play = self._create_dynamics()
        class_count = self._task_set.classes.count
        self._observer = Observer(
            config.observation, self.play, class_count, self._paint_rows, self._get_goals
        )
        self._is_user_space = not type(space).__module__.startswith("patch_env.")
        self._last_scored_batch = np.empty(self.count, object)
        self._candidate_readers: dict[tuple[int, bool], ActionReader] = {}
        self.action_space = self.play.action_reader.space
        self.observation_space = self._observer.space
        self.info_dtypes = self._list_info_dtypes()

    def _create_dynamics(self) -> EpisodeDynamics:
        dynamics_type = AttackDynamics if self.config.episode == "attack" else QueryDynamics
        return dynamics_type(self.space, self.config, self.count)

    def _list_info_dtypes(self) -> dict[str, type]:
        return SCORE_INFO_DTYPES | self.play.info_dtypes

    def create_batch(self, count: int, **changes: object) -> Self:
        config = copy_config(EpisodeConfig, self.config, **changes)
        return type(self)(self._oracle, self.space, config, count)

    def match_actions(self, reference: Self) -> Self:
        sizes = reference.space.sizes
        if sizes == self.space.sizes or not can_rescale_actions(sizes, self.space):
            return self
        return type(self)(self._oracle, RescaledSpace(self.space, sizes), self.config, self.count)

    def get_identity(self) -> SpaceIdentity:
        """Return everything that a policy's inputs and outputs depend on."""
        return {
            "patches": self.config.patches,
            "classes": self._task_set.classes.identity,
            "targeted": self._task_set.targeted,
            **self.space.get_identity(),
        }

    def _find_skip_reason(self, goal: Goal) -> str | None:
        return self.space.find_skip_reason(goal)

    def _prepare_goal(self, goal: Goal) -> None:
        self.space.prepare(goal)

    def _restart(self, rows: np.ndarray) -> None:
        self.play.restart(rows)

    def _advance(self, rows: np.ndarray, actions: ArrayLike) -> Transition:
        return self.play.advance(rows, actions, self._query)

    def decode(
        self, patch_actions: np.ndarray, goals: np.ndarray, on_host: bool = False
    ) -> Patches:
        """Call the space's `decode`, and validate the result if the space is a user's.

        Args:
            on_host: put the fills on the CPU, so that painting them there waits for no device.
        """
        patches = (self._host_space if on_host else self.space).decode(patch_actions, goals)
        if self._is_user_space:
            self._validate_patches(patches)
        return patches

    def _validate_patches(self, patches: Patches) -> None:
        space_name = type(self.space).__name__
        boxes = patches.boxes
        if (boxes < 0).any() or (boxes[..., :2] + boxes[..., 2:] > self._task_set.size).any():
            raise InputError(f"{space_name}.decode must keep every box within the image")
        if patches.fills.shape[:2] != boxes.shape[:2]:
            raise InputError(f"{space_name}.decode must give one fill for each box")

    def _decode_placed(
        self,
        rows: np.ndarray,
        patch_actions: np.ndarray,
        is_placed: np.ndarray,
        on_host: bool = False,
    ) -> Patches:
        """Decode the patches that `is_placed` [rows, patches] marks. Others get empty boxes."""
        goals = self._get_goals(rows)
        if np.count_nonzero(is_placed) == is_placed.size:
            return self.decode(patch_actions, goals, on_host)
        is_needed = is_placed.any(0)
        is_needed[is_needed.argmax()] = True  # A space decodes one patch at least.
        patches = self.decode(patch_actions.compress(is_needed, 1), goals, on_host)
        is_placed = is_placed.compress(is_needed, 1)
        boxes_per_patch = patches.boxes.shape[1] // is_placed.shape[1]
        patches.boxes[~is_placed.repeat(boxes_per_patch, 1)] = 0
        return patches

    def _query(
        self, rows: np.ndarray, patch_actions: np.ndarray, is_placed: np.ndarray
    ) -> tuple[Scores, np.ndarray | int]:
        task_indices = self.task_indices[rows]
        patches = self._decode_placed(rows, patch_actions, is_placed)
        scores = self._oracle.query(task_indices, patches)
        commit_counts = self._task_set.canvases.commit_counts[task_indices]
        batch = _ScoredBatch(rows, task_indices, commit_counts, patches)
        if len(rows) == self.count:
            self._last_scored_batch.fill(batch)
        else:
            assign_object(self._last_scored_batch, rows, batch)
        return scores, self._oracle.last_query_costs

    def observe(self, rows: np.ndarray) -> Observations:
        return cast(Observations, self._observer.observe(rows, CPU))

    def observe_on_device(self, rows: np.ndarray) -> MixedObservations:
        return self._observer.observe(rows, self.device)

    def _paint_rows(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return uint8 [rows, 3, height, width]: the canvases with the patches placed so far."""
        canvases = self._task_set.canvases.get_batch(self.task_indices[rows])
        patches = self._decode_placed(rows, *self.play.get_patches(rows), on_host=device == CPU)
        return paint_canvases(canvases, patches, device)

    def render(self, row: int) -> np.ndarray:
        batch: _ScoredBatch | None = self._last_scored_batch[row]
        if batch is None:
            pixels = self._paint_rows(np.array([row]), CPU)[0]
        else:
            position = batch.rows.tolist().index(row)
            task_index = batch.task_indices.item(position)
            canvases = self._task_set.canvases
            commits = canvases.get_commits(task_index)[: batch.commit_counts[position]]
            candidates = (*commits, batch.patches[[position]])
            pixels = reduce(Canvas.apply_patches, candidates, canvases.get_clean(task_index)).pixels
        return pixels.permute(1, 2, 0).contiguous().numpy()

    def describe_patches(self, candidates: Sequence[Patches], goal: Goal) -> list[PatchRecord]:
        records: list[PatchRecord] = []
        for candidate in candidates:
            if candidate.actions is None:  # The query of the unpatched image.
                continue
            actions = candidate.actions[0].tolist()
            patch_boxes = np.split(candidate.boxes[0], len(actions))
            for action, boxes in zip(actions, patch_boxes, strict=True):
                description = self.space.describe(action, goal)
                records.append({"box": compute_bounding_box(boxes), **description})
        return records

    def action_masks(self) -> np.ndarray:
        return self.play.action_masks()

    def commit(self, action: ArrayLike, index: int | None) -> None:
        """Make the patches of `action` part of task `index`, by default the rows' common task."""
        if index is None:
            index = get_common_task(self.task_indices)
        goal = self.oracle.ledger(index).goal
        values = np.ravel(action)
        # `Placement.action` holds integers, even if the env's own actions are continuous.
        is_continuous = self.config.action == "continuous" and values.dtype.kind == "f"
        patch_count = max(1, len(values) // len(self.space.sizes))
        patch_actions = self.read_patch_actions(values[None], patch_count, is_continuous)
        patches = self.decode(patch_actions, np.array([goal]), on_host=True)
        self._oracle.commit(int(index), patches)

    def read_patch_actions(
        self, actions: np.ndarray, patch_count: int, is_continuous: bool = False
    ) -> np.ndarray:
        """Validate whole candidates [batch, ...], and return int [batch, patch_count, numbers]."""
        key = (patch_count, is_continuous)
        if key not in self._candidate_readers:
            sizes = tuple(self.space.sizes) * patch_count
            self._candidate_readers[key] = ActionReader(sizes, len(sizes), is_continuous)
        cursor = np.zeros(len(actions), np.int64)
        choices = self._candidate_readers[key].read(actions.reshape(len(actions), -1), cursor)
        return choices.reshape(len(actions), patch_count, -1)

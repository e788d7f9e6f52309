"""White-box episodes: one patch at a fixed position, whose pixels follow the victim's gradient."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from patch_env.episodes.actions import require_valid_actions, to_action_array
from patch_env.episodes.batch import Episodes, Transition
from patch_env.episodes.config import LavanConfig, copy_config
from patch_env.episodes.requests import (
    Phase,
    Request,
    Steps,
    concatenate_patches,
    run_steps,
    split_scores,
)
from patch_env.objective import (
    SCORE_INFO_DTYPES,
    Goal,
    Responses,
    compute_log_odds,
    compute_logit_gap,
    compute_responses,
)
from patch_env.oracle.oracle import Oracle
from patch_env.oracle.task_scorer import Evaluation
from patch_env.patches import Canvas, Patches, to_bytes, to_unit
from patch_env.scoring.scorer import ScorerOutput
from patch_env.scoring.white_box import RowObjective
from patch_env.spaces.mask import MaskSpace
from patch_env.spaces.space import PatchRecord, describe_pixels

MAX_MAGNITUDE = 1e6
"""The bound of unbounded observations, since Gymnasium's checker requires a finite one."""

OBJECTIVES = {"logits": compute_logit_gap, "log_odds": compute_log_odds}

Differentiator = Callable[[Sequence[Canvas], Patches, RowObjective], tuple[ScorerOutput, Tensor]]
"""Returns the candidates' logits, and the objective's gradient with respect to their fills."""


@dataclass
class GradientRequest(Request[tuple[ScorerOutput, Tensor]]):
    """Differentiates the objective named `objective`, for candidates with `goals` [rows, 2].

    Only requests to one victim may be merged. The reply is on the CPU.
    """

    _differentiate: Differentiator
    canvases: list[Canvas]
    patches: Patches
    goals: np.ndarray
    objective: str

    phase = Phase.QUERY

    def get_batch_key(self) -> Hashable:
        return self.canvases[0].pixels.shape, self.patches.fills.shape[1:], self.objective

    @classmethod
    def execute_batch(cls, requests: Sequence[Self]) -> list[tuple[ScorerOutput, Tensor]]:
        canvases = [canvas for request in requests for canvas in request.canvases]
        goals = np.concatenate([request.goals for request in requests])

        def compute_objective(logits: Tensor, batch_rows: slice) -> Tensor:
            return OBJECTIVES[requests[0].objective](logits, goals[batch_rows])

        patches = concatenate_patches([request.patches for request in requests])
        scored, gradients = requests[0]._differentiate(canvases, patches, compute_objective)
        row_counts = [len(request.patches) for request in requests]
        scores = split_scores(scored, row_counts)
        return list(zip(scores, gradients.cpu().split(row_counts), strict=True))


class LavanEpisodes(Episodes):
    """The patch starts black, and each action is added to its pixels.

    Attributes:
        shape: (3, height, width) of its bounding box. Actions and observations are that, flat.
    """

    def __init__(
        self,
        oracle: Oracle,
        differentiate: Differentiator,
        space: MaskSpace,
        config: LavanConfig,
        count: int = 1,
    ) -> None:
        self.space = space
        self.config = config
        self.shape = (3, *space.box_mask.shape)
        length = math.prod(self.shape)
        super().__init__(oracle, count, length)
        unbounded = spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, (length,), np.float32)
        patch = spaces.Box(0, 1, (length,), np.float32) if config.domain == "image" else unbounded
        self.action_space = spaces.Box(-1, 1, (length,), np.float32)
        self.observation_space = spaces.Dict({"patch": patch, "gradient": unbounded})
        self.info_dtypes = SCORE_INFO_DTYPES | {"probability": float, "gradient_calls": int}
        self._differentiate = differentiate
        self._patch = np.zeros((self.count, length), np.float32)
        self._gradient = np.zeros((self.count, length), np.float32)
        self._log_score = np.zeros(self.count)
        self._step_count = np.zeros(self.count, np.int64)

    def create_batch(self, count: int, **changes: object) -> Self:
        config = copy_config(LavanConfig, self.config, **changes)
        return type(self)(self._oracle, self._differentiate, self.space, config, count)

    def _get_canvases(self, rows: np.ndarray) -> list[Canvas]:
        return self._task_set.canvases.get_batch(self.task_indices[rows])

    def _create_patches(self, rows: np.ndarray, values: np.ndarray) -> Patches:
        """Return boxes that show `values` within the mask, and the canvas outside it."""
        fills = torch.from_numpy(values).view(-1, *self.shape)
        if not self.space.box_mask.all():
            windows = [canvas.pixels[self.space.window] for canvas in self._get_canvases(rows)]
            fills = torch.where(self.space.box_mask, fills, to_unit(torch.stack(windows)))
        if self.config.domain == "image":
            fills = to_bytes(fills)
        return Patches(np.tile(self.space.box, (len(rows), 1, 1)), fills[:, None])

    def _compute_gradients(
        self, rows: np.ndarray, patches: Patches
    ) -> Steps[tuple[Responses, np.ndarray]]:
        """Return the responses and the observed gradients. Each row is one gradient call."""
        goals = self._get_goals(rows)
        scored, gradients = yield GradientRequest(
            self._differentiate, self._get_canvases(rows), patches, goals, self.config.gradient
        )
        logits, forward_passes = scored
        self._oracle.record_gradient_calls(self.task_indices[rows], int(forward_passes.sum()))
        masked = (gradients * self.space.box_mask).flatten(1).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return compute_responses(logits, goals), masked.numpy()

    def _restart(self, rows: np.ndarray) -> None:
        run_steps(self.restart_deferred(rows))

    def _advance(self, rows: np.ndarray, actions: ArrayLike) -> Transition:
        return run_steps(self.advance_deferred(rows, actions))

    def restart_deferred(self, rows: np.ndarray) -> Steps[None]:
        """Clear the state of `rows`, and yield their gradient call as a request."""
        self._patch[rows] = 0
        self._step_count[rows] = 0
        patches = self._create_patches(rows, self._patch[rows])
        responses, self._gradient[rows] = yield from self._compute_gradients(rows, patches)
        self._log_score[rows] = responses.log_score

    def advance_deferred(self, rows: np.ndarray, actions: ArrayLike) -> Steps[Transition]:
        """Add `actions` to the patches of `rows`, and yield their gradient call as a request."""
        change = to_action_array(actions, (len(rows), self._patch.shape[1]), self.action_space)
        require_valid_actions(change, np.abs(change) <= 1 + 1e-6, self.action_space)
        values = (self._patch[rows] + change).astype(np.float32)
        if self.config.domain == "image":
            values = values.clip(0, 1)
        task_indices = self.task_indices[rows]
        patches = self._create_patches(rows, values)
        self._oracle.require_budget(task_indices)
        responses, gradient = yield from self._compute_gradients(rows, patches)
        evaluation = Evaluation(responses, forward_pass_count=0)  # Counted with the gradients.
        pixel_counts = np.full(len(rows), self.space.pixel_count)
        scores = self._oracle.record_queries(task_indices, patches, evaluation, pixel_counts)

        reward = scores.log_score - self._log_score[rows]
        self._patch[rows] = values
        self._gradient[rows] = gradient
        self._log_score[rows] = scores.log_score
        self._step_count[rows] += 1
        step_count = self._step_count[rows]
        probability = np.exp(scores.log_score)
        # The other classes may reach `confidence` in total while the label is still the top one.
        terminated = scores.success & (probability >= self.config.confidence)
        truncated = ~terminated & (step_count >= self.config.max_steps)
        info = scores.to_info() | {"probability": probability, "gradient_calls": step_count + 1}
        return Transition(reward, terminated, truncated, np.ones(len(rows), bool), info)

    def observe(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {"patch": self._patch[rows], "gradient": self._gradient[rows]}

    def render(self, row: int) -> np.ndarray:
        rows = np.array([row])
        (canvas,) = self._get_canvases(rows)
        pixels = canvas.apply_patches(self._create_patches(rows, self._patch[rows])).pixels
        return to_bytes(to_unit(pixels)).permute(1, 2, 0).contiguous().numpy()

    def describe_patches(self, candidates: Sequence[Patches], goal: Goal) -> list[PatchRecord]:
        return [
            {"box": patches.boxes[0, 0].tolist(), **describe_pixels(patches.fills[0, 0].numpy())}
            for patches in candidates
        ]

"""The scorer that routes each candidate to the incremental engine, ONNX Runtime or eager torch."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import Canvas, Patches
from patch_env.scoring.backends import InferenceBackends, get_backend_cache
from patch_env.scoring.batching import (
    retry_on_out_of_memory,
)
from patch_env.scoring.checks import TOLERANCE
from patch_env.scoring.dense import run_engine_densely, run_runtime
from patch_env.scoring.eager import EagerScorer
from patch_env.scoring.policy import BackendPolicy
from patch_env.scoring.scorer import ScorerOutput
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.victim import Victim

if TYPE_CHECKING:
    from patch_env.scoring.runtime import Runtime

ENGINE_BATCH_SIZE = 32
"""On a CPU, for images of 224 x 224. Larger batches fall out of the processor's caches."""

MAX_EAGER_CLEAN_IMAGES = 8
"""So many single clean images do not trigger the export: the engine may take every later query."""


def _find_near_ties(logits: Tensor) -> list[int]:
    """Return the rows whose top two logits are so close that rounding could swap them."""
    values = logits.numpy(force=logits.requires_grad or not logits.is_cpu)  # `force` is slow.
    gaps = np.maximum.reduce(values, 1, keepdims=True) - values
    if np.count_nonzero(gaps <= 2 * TOLERANCE) == len(values):
        return []
    scale = (np.abs(values).max(1, keepdims=True) / 10).clip(max=1)  # Small logits, small errors.
    return np.flatnonzero((gaps <= 2 * TOLERANCE * scale).sum(1) > 1).tolist()


def _select_rows(
    canvases: Sequence[Canvas], patches: Patches, rows: list[int]
) -> tuple[Sequence[Canvas], Patches]:
    """Return the candidates at `rows`, which are distinct and ascending."""
    if len(rows) == len(canvases):
        return canvases, patches
    return [canvases[row] for row in rows], patches[rows]


class FastScorer:
    """A `Scorer` for a torch module that does not change. `create_scorer` lists its arguments."""

    def __init__(
        self,
        victim: Victim,
        precision: str,
        eager_query_count: int,
        policy: BackendPolicy,
        allows_engine: bool,
    ) -> None:
        self._victim = victim
        self._precision = precision
        self._remaining_eager_queries = eager_query_count
        self._eager_clean_image_count = 0
        self._policy = policy
        # A filter may change any pixel.
        self._can_use_engine = allows_engine and policy.uses_engine and not victim.filters
        self._eager = EagerScorer(victim, precision)
        self._is_on_cpu = victim.device.type == "cpu"
        self._can_cache_logits = self._is_on_cpu and not victim.has_user_filter
        self._float32_scorer = None
        if self._is_on_cpu and precision != "float32":
            self._float32_scorer = FastScorer(victim, "float32", 0, policy, allows_engine)

    def score(self, canvases: Sequence[Canvas], patches: Patches) -> ScorerOutput:
        victim = self._victim
        self._remaining_eager_queries -= len(canvases)
        if self._remaining_eager_queries < 0 and self._has_repeatable_scores(canvases[0]):
            cache = get_backend_cache(victim)
            with cache.lock:
                if backends := cache.get_backends(victim, canvases[0], self._policy):
                    scorer = self
                    if self._float32_scorer and not self._may_use_engine(backends, len(canvases)):
                        scorer = self._float32_scorer
                    return scorer._score_cached(backends, canvases, patches, allows_engine=True)
        return self._eager.score(canvases, patches)

    def _has_repeatable_scores(self, canvas: Canvas) -> bool:
        """Return whether the model is deterministic, and returns a score for every class."""
        victim = self._victim
        description = victim.classifier.description or victim.undefended.probe(canvas.pixels)
        return not (description.is_random or description.output_format.is_partial)

    def _may_use_engine(self, backends: InferenceBackends, row_count: int) -> bool:
        """On a CPU, only the engine is faster in bfloat16 than ONNX Runtime is in float32."""
        if not self._can_use_engine or row_count < self._policy.min_batch_size:
            return False
        return backends.get_activation_cache(self._precision).engine is not None

    def _score_cached(
        self,
        backends: InferenceBackends,
        canvases: Sequence[Canvas],
        patches: Patches,
        allows_engine: bool,
    ) -> ScorerOutput:
        """Score the candidates, and take the repeated ones from the logit cache.

        Args:
            allows_engine: False for candidates that the bfloat16 engine has already declined.
        """
        compute = partial(self._score_uncached, backends, allows_engine)
        if patches.fills.requires_grad or not self._can_cache_logits:
            return compute(canvases, patches)
        scope = (self._victim.filters, self._precision, self._can_use_engine)
        return backends.logit_cache.score(canvases, patches, scope, compute)

    def _score_uncached(
        self,
        backends: InferenceBackends,
        allows_engine: bool,
        canvases: Sequence[Canvas],
        patches: Patches,
    ) -> ScorerOutput:
        engine_rows: list[int] = []
        if allows_engine and self._can_use_engine:
            engine_rows, newly_cached_rows = self._select_engine_rows(backends, canvases, patches)
        if engine_rows:
            passes = np.ones(len(canvases), np.int64)
            passes[newly_cached_rows] += 1
            logits = self._run_engine(backends, *_select_rows(canvases, patches, engine_rows))
            if dense_rows := sorted(set(range(len(canvases))) - set(engine_rows)):
                dense = self._score_dense(backends, *_select_rows(canvases, patches, dense_rows))
                order = np.argsort(engine_rows + dense_rows).tolist()
                logits = torch.cat([logits, dense.logits])[order]
                passes[dense_rows] = dense.passes
        else:
            logits, passes = self._score_dense(backends, canvases, patches)
        # A backend's rounding must never decide a success, so the eager model scores near ties.
        if self._precision == "float32" and (tied_rows := _find_near_ties(logits)):
            logits = logits.clone()
            # On a CPU each is scored alone, so that its rounding does not depend on the batch.
            for rows in [[row] for row in tied_rows] if self._is_on_cpu else [tied_rows]:
                logits[rows] = self._eager.score(*_select_rows(canvases, patches, rows)).logits
            passes[tied_rows] += 1
        return ScorerOutput(logits, passes)

    def _select_engine_rows(
        self, backends: InferenceBackends, canvases: Sequence[Canvas], patches: Patches
    ) -> tuple[list[int], list[int]]:
        """Return the rows for the engine, and those among them whose image it cached just now."""
        policy = self._policy
        needs_gradient = patches.fills.requires_grad
        # Without ONNX Runtime, incremental inference is faster even at batch size 1.
        has_runtime = self._is_on_cpu and not needs_gradient
        if has_runtime and len(canvases) < policy.min_batch_size:
            return [], []
        if needs_gradient and not backends.supports_gradients:
            return [], []
        fractions = patches.boxes[..., 2:].prod(2).sum(1) / canvases[0].pixels[0].numel()
        is_eligible = (fractions > 0) & (fractions <= policy.max_changed_fraction)
        cache = backends.get_activation_cache(self._precision)
        return cache.admit(canvases, np.flatnonzero(is_eligible).tolist(), fractions, has_runtime)

    def _run_engine(
        self, backends: InferenceBackends, canvases: Sequence[Canvas], patches: Patches
    ) -> Tensor:
        victim = self._victim
        score = partial(backends.get_activation_cache(self._precision).score, canvases, patches)
        with reset_torch_modes(patches.fills.requires_grad), victim.network.enable_eval_mode():
            scores = retry_on_out_of_memory(victim, canvases, score, ENGINE_BATCH_SIZE)
        return victim.convert_to_logits(scores, len(canvases))

    def _score_dense(
        self, backends: InferenceBackends, canvases: Sequence[Canvas], patches: Patches
    ) -> ScorerOutput:
        """Score candidates that the engine's activation cache does not serve."""
        if not self._is_on_cpu or patches.fills.requires_grad:
            return self._eager.score(canvases, patches)
        if self._float32_scorer is None:
            runtime = self._get_runtime(backends, canvases, patches)
            if runtime is None:
                return self._eager.score(canvases, patches)
            scores = run_runtime(self._victim, runtime, canvases, patches)
        else:
            engine = backends.get_activation_cache(self._precision).engine
            if not (
                engine and engine.is_compute_bound and len(canvases) >= self._policy.min_batch_size
            ):
                # These are cached as float32, so confirming a success takes no second pass.
                return self._float32_scorer._score_cached(
                    backends, canvases, patches, allows_engine=False
                )
            scores = run_engine_densely(self._victim, engine, canvases, patches)
        logits = self._victim.convert_to_logits(scores, len(canvases))
        return ScorerOutput(logits, np.ones(len(canvases), np.int64))

    def _get_runtime(
        self, backends: InferenceBackends, canvases: Sequence[Canvas], patches: Patches
    ) -> Runtime | None:
        takes_floats = bool(self._victim.filters) or patches.fills.is_floating_point()
        if len(canvases) == 1 and not patches.boxes.size and not backends.has_runtime(takes_floats):
            self._eager_clean_image_count += 1
            if self._eager_clean_image_count <= MAX_EAGER_CLEAN_IMAGES:
                return None
        return backends.get_runtime(takes_floats)

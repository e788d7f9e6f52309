"""A model's fast backends. Each is built on first use, and checked against the eager model."""

import threading
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from patch_env.caches import Cache
from patch_env.errors import format_error
from patch_env.patches import Canvas, to_unit
from patch_env.scoring.checks import require_traceable
from patch_env.scoring.incremental.activation_cache import ActivationCache
from patch_env.scoring.incremental.planning import build_engine, check_gradient
from patch_env.scoring.logit_cache import LogitCache
from patch_env.scoring.policy import BackendPolicy
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.classifier import Classifier
from patch_env.victims.generators import ReachableGenerators
from patch_env.victims.modules import list_modules, list_weights
from patch_env.victims.network import Function, Network
from patch_env.victims.victim import Victim

if TYPE_CHECKING:
    from patch_env.scoring.runtime import Runtime

MAX_REASON_LENGTH = 300
"""The exporter's messages can hold a whole graph."""

_reported_failures = WeakKeyDictionary[Function, set[str]]()
"""The backends whose failure has been reported, for each model."""


class BackendWarning(RuntimeWarning):
    """A backend failed its check. Scores are still correct, but slower."""


def try_build_backend[T](
    network: Network, victim_name: str, backend_name: str, build: Callable[[], T]
) -> T | None:
    """Return `build()`. If it raises, return None, and warn once for this model and backend."""
    try:
        with reset_torch_modes(gradients=False), network.enable_eval_mode():
            return build()
    except Exception as error:  # Tracing runs the user's code on proxies, so it may raise anything.
        reason = format_error(error)[:MAX_REASON_LENGTH]
    reported = _reported_failures.setdefault(network.model, set())
    if backend_name not in reported:
        reported.add(backend_name)
        warnings.warn(
            f"{backend_name} failed its check on victim {victim_name}, so a slower backend is "
            f"used: {reason}",
            BackendWarning,
            stacklevel=2,
        )
    return None


class InferenceBackends:
    """The backends for a model's present weights, on images of the size of `canvas`.

    A published model skips the checks of traceability and of the gradient: it is known to be a
    pure function of its input, with torch's own backward pass.
    """

    def __init__(self, victim: Victim, canvas: Canvas, policy: BackendPolicy) -> None:
        self._network = victim.network
        self._policy = policy
        self._canvas = Canvas(canvas.pixels)
        self._is_published = victim.is_published
        self._is_cacheable = victim.is_published and not victim.has_checkpoint
        self._try_build = partial(try_build_backend, self._network, victim.base_name)
        self._runtimes = Cache[bool, "Runtime | None"](2)
        self._activation_caches = Cache[str, ActivationCache](2)
        self.logit_cache = LogitCache()

    def get_runtime(self, takes_floats: bool) -> Runtime | None:
        """Return ONNX Runtime for floats in [0, 1] or for uint8; None if it failed its check."""
        return self._runtimes.get(takes_floats, self._try_build_runtime)

    def has_runtime(self, takes_floats: bool) -> bool:
        """Return whether `get_runtime` would return without an export."""
        return takes_floats in self._runtimes

    def _try_build_runtime(self, takes_floats: bool) -> Runtime | None:
        return self._try_build("ONNX Runtime", partial(self._build_runtime, takes_floats))

    def _build_runtime(self, takes_floats: bool) -> Runtime:
        # A GPU never needs onnxruntime.
        from patch_env.scoring.runtime_builder import build_runtime

        if not self._is_published:
            require_traceable(self._network, to_unit(self._canvas.pixels[None]))
        return build_runtime(self._network, self._canvas, takes_floats, self._is_cacheable)

    def get_activation_cache(self, precision: str) -> ActivationCache:
        """Return the cache that owns the incremental engine for `precision`."""
        return self._activation_caches.get(precision, self._create_activation_cache)

    def _create_activation_cache(self, precision: str) -> ActivationCache:
        dtype = getattr(torch, precision)
        build = partial(build_engine, self._network, self._canvas, dtype, self._policy)
        try_build = partial(self._try_build, "the incremental engine", build)
        return ActivationCache(try_build, self._policy.min_uses_to_cache)

    @cached_property
    def supports_gradients(self) -> bool:
        """Whether there is a float32 engine, and it gives the model's own gradient."""
        cache = self.get_activation_cache("float32")
        if self._is_published or cache.engine is None:
            return cache.engine is not None
        cache.clear()  # The check overwrites the engine's first slot.
        check = partial(check_gradient, self._network, cache.engine, self._canvas)
        return self._try_build("the incremental engine's gradient", check) is not None


class BackendCache:
    """Holds a classifier's backends until its weights, the image size or the policy change.

    Attributes:
        lock: must be held while the backends are in use.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._settings: object = None
        self._model_state: object = None
        self._backends: InferenceBackends | None = None

    def get_backends(
        self, victim: Victim, canvas: Canvas, policy: BackendPolicy
    ) -> InferenceBackends | None:
        """Return the backends, or None if the model has hooks, may be random or is too small."""
        settings = (canvas.pixels.shape, policy)
        if settings == self._settings and (victim.is_published or victim.is_snapshot):
            return self._backends
        modules = list_modules(victim.network)
        if any(map(_has_hooks, modules)):
            return None  # Whoever hooked the model expects to see every forward pass.
        weights = list_weights(modules)
        model_state = (modules, [(weight.data_ptr(), weight._version) for weight in weights])
        if settings != self._settings or model_state != self._model_state:
            is_large = sum(map(torch.numel, weights)) >= policy.min_weight_count
            is_eligible = is_large and not _has_generator(victim)
            self._backends = InferenceBackends(victim, canvas, policy) if is_eligible else None
            self._settings = settings
            self._model_state = model_state
        return self._backends


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _has_generator(victim: Victim) -> bool:
    """Return whether the model has a generator. The probe can miss a draw that is rarely made."""
    if victim.is_published:
        return False
    generators = ReachableGenerators([victim.network.model], victim.device)
    return generators.has_private_generator or generators.has_hidden_generator


_backend_caches = WeakKeyDictionary[Classifier, BackendCache]()


def get_backend_cache(victim: Victim) -> BackendCache:
    """Return the cache for the victim's classifier. It is freed together with the classifier."""
    cache = _backend_caches.get(victim.classifier)
    return cache or _backend_caches.setdefault(victim.classifier, BackendCache())

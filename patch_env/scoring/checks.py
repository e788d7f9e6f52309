"""The checks that a backend must pass before it replaces a model's forward pass."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from patch_env.patches import Canvas, Patches
from patch_env.victims.network import Network

TOLERANCE = 1e-3
"""The maximum difference between a backend's logit and the eager model's."""

_VALUE_READERS = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__", "__dlpack__"}
    | {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__set__"}
)
"""Tensor methods whose effect a trace does not record."""


class BackendCheckError(Exception):
    """A backend would not reproduce the eager model."""


def create_check_patches(canvas: Canvas) -> Patches:
    """Return three candidates, each a square of noise: in two corners, and in the interior."""
    height, width = canvas.pixels.shape[1:]
    side = max(1, min(height, width) // 7)
    corners = [(0, 0), (height - side, width - side), (height // 2, width // 3)]
    noise = np.random.default_rng(0).integers(256, size=(3, 1, 3, side, side), dtype=np.uint8)
    boxes = np.array([[(*corner, side, side)] for corner in corners])
    return Patches(boxes, torch.from_numpy(noise))


def require_same_scores(actual: Tensor, expected: Tensor) -> None:
    """Raise `BackendCheckError` unless the scores agree within half of `TOLERANCE`."""
    if actual.shape != expected.shape:
        raise BackendCheckError(f"its scores have shape {actual.shape}, not {expected.shape}")
    if not torch.allclose(actual.to(expected), expected, rtol=0, atol=TOLERANCE / 2):
        difference = (actual - expected).abs().max()
        raise BackendCheckError(f"its scores differ from the model's by {difference:.2g}")


def list_tensors(value: object) -> list[Tensor]:
    """Return the tensors in a nest of lists, tuples and dicts."""
    leaves: list[object] = []
    fx.node.map_aggregate([value], leaves.append)  # type: ignore[type-var]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _TraceHazardDetector(TorchFunctionMode):
    """Detects the operations that a trace of tensor operations would miss."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.has_hazard = False
        self._tensors_by_storage = defaultdict[int, dict[int, Tensor]](dict)
        self._register(image)

    def _register(self, tensor: Tensor) -> None:
        self._tensors_by_storage[get_storage_address(tensor)][id(tensor)] = tensor

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        inputs = list_tensors([args, kwargs])
        versions = [tensor._version for tensor in inputs]
        result = func(*args, **kwargs or {})
        self.has_hazard |= getattr(func, "__name__", "") in _VALUE_READERS
        for tensor, version in zip(inputs, versions, strict=True):
            if tensor._version != version:
                aliases = self._tensors_by_storage[get_storage_address(tensor)]
                self.has_hazard |= aliases.keys() != {id(tensor)}
        for tensor in list_tensors(result):
            self._register(tensor)
        return result


def require_traceable(network: Network, image: Tensor) -> None:
    """Raise `BackendCheckError` if a trace of `network` on `image` could be wrong for others."""
    image = image.clone()
    with _TraceHazardDetector(image) as detector:
        network(image)
    if detector.has_hazard:
        raise BackendCheckError(
            "the model reads a tensor's values in Python, or overwrites a weight or a view"
        )

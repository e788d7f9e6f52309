"""A network as an ONNX graph, and the on-disk cache of published models' graphs."""

import hashlib
import io
import threading
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from patch_env.inputs.files import open_atomic
from patch_env.victims.modules import copy_sharing_weights
from patch_env.victims.network import Network, hash_weights

INPUT_NAME = "images"
MAX_CACHED_GRAPHS = 8
GRAPH_FORMAT = 4
"""Part of the cache key. It changes whenever the export or `rewrite_for_crops` does."""

_EXPORT_LOCK = threading.Lock()  # The exporter keeps its state in globals.


class _ByteInputNetwork(nn.Module):
    """Takes uint8 images: a quarter of the memory to paint, and the runtime converts them."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> object:
        return self.network(pixels.float(), max_level=255)


def export_module(module: nn.Module, images: Tensor, any_batch: bool = True) -> bytes:
    """Return the ONNX graph of `module` for inputs like `images`, or with `any_batch` size."""
    file: Any = io.BytesIO()
    options: dict[str, Any] = {"dynamic_axes": {INPUT_NAME: {0: "batch"}}} if any_batch else {}
    # The TorchScript exporter takes a second where the dynamo one takes ten. It warns of every
    # shape check, and on failure it would print the whole graph.
    silence = patch.multiple(torch._C, _jit_onnx_log=DEFAULT, _jit_set_onnx_log_enabled=DEFAULT)
    torch._C._jit_set_onnx_log_enabled(False)  # The user's own export leaves it on.
    with _EXPORT_LOCK, silence, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (images.clone(),), file, input_names=[INPUT_NAME], dynamo=False, **options
        )
    return file.getvalue()


def export_network(network: Network, images: Tensor) -> bytes:
    """Return the graph for uint8 `images`, or for floats in [0, 1]."""
    copied = copy_sharing_weights(network)  # The exporter sets the modules' modes.
    module = copied if images.is_floating_point() else _ByteInputNetwork(copied).eval()
    return export_module(module, images)


def compute_cache_path(network: Network, images: Tensor) -> Path:
    """Return the graph's path for a published model, whose code the libraries' versions fix."""
    versions = list(map(version, ("patchattack-gym", "torch", "torchvision", "timm")))
    input_format = (images.shape[1:], images.dtype, network.preprocessing)
    key = (repr(network), hash_weights(network), input_format, versions, GRAPH_FORMAT)
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    return user_cache_path("patchattack-gym") / "graphs" / f"{name}.onnx"


def store_graph(path: Path, graph: bytes) -> None:
    """Write `graph`, and evict the oldest. An unwritable cache costs only the next export."""
    with suppress(OSError):
        with open_atomic(path) as file:
            file.write(graph)
        oldest_first = sorted(path.parent.glob("*.onnx"), key=lambda other: other.stat().st_mtime)
        for evicted in oldest_first[:-MAX_CACHED_GRAPHS]:
            evicted.unlink()

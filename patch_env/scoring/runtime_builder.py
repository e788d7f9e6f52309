"""Exporting a model for ONNX Runtime, or loading its cached graph, and checking the result."""

from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from patch_env.patches import Canvas, Patches, paint_canvases, to_unit
from patch_env.scoring.checks import BackendCheckError, create_check_patches, require_same_scores
from patch_env.scoring.chunks import ChunkRunner
from patch_env.scoring.crop_geometry import CropGeometry
from patch_env.scoring.crop_runtime import GEOMETRY_KEY, CropRuntime
from patch_env.scoring.export import compute_cache_path, export_network, store_graph
from patch_env.scoring.runtime import Runtime
from patch_env.victims.network import Network


def _load_and_check(graph: bytes, canvas: Canvas, patches: Patches, expected: Tensor) -> Runtime:
    """Return the runtime for `graph`, or raise unless it gives `patches` the `expected` scores."""
    runner = ChunkRunner(graph)
    geometry = runner.get_metadata(GEOMETRY_KEY)
    runtime: Runtime = Runtime(runner)
    if geometry:
        runtime = CropRuntime(runner, CropGeometry.model_validate_json(geometry))
    canvases = [canvas] * len(patches)
    scores = runtime.score(canvases, patches)
    require_same_scores(torch.from_numpy(scores), expected)
    # The first call made whole passes and cached the canvas, so the second uses crops.
    if geometry and not np.array_equal(runtime.score(canvases, patches), scores):
        raise BackendCheckError("its scores on crops differ from those on whole images")
    return runtime


def build_runtime(
    network: Network, canvas: Canvas, takes_floats: bool, is_cacheable: bool
) -> Runtime:
    """Return a runtime for images of the size of `canvas`, or raise if its scores are wrong.

    Args:
        takes_floats: whether its images are floats in [0, 1], not uint8.
        is_cacheable: whether the graph may be stored on disk. A user's weights may not, and a
            user's code can change without changing the cache key.
    """
    patches = create_check_patches(canvas)
    if takes_floats:
        patches = Patches(patches.boxes, to_unit(patches.fills))
    images = paint_canvases([canvas] * len(patches), patches)
    expected = network.compute_scores(to_unit(images.clone()))
    load_and_check = partial(_load_and_check, canvas=canvas, patches=patches, expected=expected)

    path = compute_cache_path(network, images) if is_cacheable else None
    if path:
        with suppress(Exception):  # The errors for a damaged file have no common base class.
            return load_and_check(path.read_bytes())

    def check_and_store(graph: bytes) -> Runtime:
        runtime = load_and_check(graph)
        if path:
            store_graph(path, graph)
        return runtime

    from patch_env.scoring.crop_graph import rewrite_for_crops  # Only an export needs `onnx`.

    graph = export_network(network, images[:1])
    with suppress(Exception):  # The graph as exported gives the same scores, only more slowly.
        if not takes_floats and (rewritten := rewrite_for_crops(graph)):
            return check_and_store(rewritten)
    return check_and_store(graph)

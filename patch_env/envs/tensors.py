"""Conversion between the episodes' NumPy arrays and a caller's tensors."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import PyTree, tree_flatten, tree_unflatten

from patch_env.patches import to_device


def to_host[T](values: T | Tensor) -> T | np.ndarray:
    """Return a tensor on any device as an array, and any other value unchanged."""
    if not isinstance(values, Tensor):
        return values
    if values.dtype == torch.bfloat16:  # NumPy has no such type.
        values = values.float()
    return values.numpy(force=True)


def to_tensors(results: PyTree, device: torch.device) -> PyTree:
    """Return `results`, arrays in nested tuples and dicts, with each as a tensor on `device`.

    Tensors are returned unchanged. float64 becomes float32, which is what networks take and the
    widest float on MPS.
    """
    leaves, structure = tree_flatten(results)
    positions_by_dtype = defaultdict(list)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray):
            leaves[position] = leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf
            positions_by_dtype[leaves[position].dtype].append(position)
    for positions in positions_by_dtype.values():
        tensors = _copy_arrays([leaves[position] for position in positions], device)
        for position, tensor in zip(positions, tensors, strict=True):
            leaves[position] = tensor
    return tree_unflatten(leaves, structure)


def _copy_arrays(arrays: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return arrays of one dtype on `device`, in one transfer: a step has up to forty."""
    if device.type == "cpu":
        return list(map(torch.from_numpy, arrays))
    buffer = to_device(np.concatenate(arrays, axis=None), device)
    # These parts have separate version counters: writing to a reward must not invalidate an
    # observation that autograd has saved.
    parts = buffer.unsafe_split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]

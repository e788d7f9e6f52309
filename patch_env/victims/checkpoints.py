"""Loads weights from files as training scripts save them. Pickled code is never run."""

import logging
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from patch_env.defences.denoising import read_tensorpack
from patch_env.errors import InputError
from patch_env.inputs.files import PathLike
from patch_env.victims.legacy_checkpoints import read_legacy_checkpoint

# The classes that training scripts store beside the weights. They are unpickled as `_Placeholder`.
_METADATA_CLASSES = (
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "datetime.timedelta"),
    *("pathlib.PosixPath", "pathlib._local.PosixPath"),
    *("pathlib.WindowsPath", "pathlib._local.WindowsPath"),
    *("numpy.core.multiarray.scalar", "numpy.core.multiarray._reconstruct"),
    *("numpy._core.multiarray.scalar", "numpy._core.multiarray._reconstruct"),
    *("numpy.dtype", "numpy.ndarray"),
)
_TORCH_SAFE_GLOBALS = ("_codecs.encode", "__builtin__.set", "collections.Counter", "torch.device")
_DEFAULT_PREFIXES = ("", "state_dict.", "model_state_dict.", "model.", "net.")
_AVERAGED_WEIGHTS_NAME = re.compile(r"(?i)(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])")

_logger = logging.getLogger(__name__)

StateDict = dict[str, object]


class _Placeholder:
    """Accepts and discards the arguments and state of a pickled object."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_tensors(path: PathLike, argument: str) -> object:
    """Read a safetensors, `torch.save` or Tensorpack file. Error messages call it `argument`."""
    path = Path(path).expanduser()
    try:
        if path.suffix == ".npz":
            return read_tensorpack(path)
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        if not zipfile.is_zipfile(path):
            placeholders = dict.fromkeys(_METADATA_CLASSES + _TORCH_SAFE_GLOBALS, _Placeholder)
            return read_legacy_checkpoint(path.read_bytes(), placeholders)
        with torch.serialization.safe_globals([(_Placeholder, name) for name in _METADATA_CLASSES]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{argument} {path} is damaged or holds pickled code; it must hold tensors only"
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{argument} {path} cannot be read: {error!r}") from error


def load_weights(
    network: nn.Module,
    content: object,
    origin: PathLike,
    key: str | None = None,
    ignored_prefixes: tuple[str, ...] = (),
) -> None:
    """Load the state dict in `content`, however a script has nested it. Every weight must match.

    Args:
        origin: what error messages call the checkpoint.
        key: selects one of several state dicts.
        ignored_prefixes: of weights that only training needs.
    """
    if not isinstance(content, Mapping):
        raise InputError(f"checkpoint {origin} must hold a state dict")
    network_keys = {_strip_compile_prefix(name): name for name in network.state_dict()}
    state_dicts = _find_state_dicts(content, list(network_keys))
    if not state_dicts:  # `load_state_dict` then reports what does not match.
        state_dicts = {"": {str(name): value for name, value in content.items()}}
    state_dict = state_dicts[_select_prefix(list(state_dicts), key, origin)]
    weights = {
        network_keys.get(name, name): value
        for name, value in state_dict.items()
        if not name.startswith(ignored_prefixes)
    }
    try:
        network.load_state_dict(weights)
    except (RuntimeError, AttributeError) as error:
        # Each line has one kind of mismatch, and may list every key of the model.
        lines = [" ".join(line.split())[:250] for line in str(error).splitlines()[:5]]
        raise InputError(
            f"checkpoint {origin} does not fit the model: {' '.join(lines)}"
        ) from error


def _strip_compile_prefix(key: str) -> str:
    """Remove what `torch.compile` adds to a state dict's keys."""
    return key.replace("_orig_mod.", "")


def _iterate_mappings(
    mapping: Mapping[object, object], path: str = "", max_depth: int = 3
) -> Iterator[tuple[str, Mapping[object, object]]]:
    """Yield `mapping` and those nested in it, each after the keys that lead to it, as in `a.b.`."""
    yield path, mapping
    if max_depth == 0:
        return
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _iterate_mappings(value, f"{path}{key}.", max_depth - 1)


def _find_prefixes(entries: StateDict, expected_keys: list[str]) -> tuple[str, ...]:
    """Return the key prefixes under which `entries` has the largest number of `expected_keys`."""
    candidates = {
        key.removesuffix(suffix)
        for key, suffix in product(entries, expected_keys[:3])
        if f".{key}".endswith(f".{suffix}")
    }
    match_counts = {
        prefix: sum(prefix + key in entries for key in expected_keys)
        for prefix in sorted(candidates)
    }
    max_count = max(match_counts.values(), default=0)
    return tuple(prefix for prefix, count in match_counts.items() if count == max_count)


def _find_state_dicts(
    content: Mapping[object, object], expected_keys: list[str]
) -> dict[str, StateDict]:
    """Return each state dict in `content` that may be the model's, by its full prefix.

    Each also gets the tensors beside it that belong to no other, so that loading rejects them: they
    may be a normalisation or a head, without which the model is not the trained one.
    """
    state_dicts = {}
    for path, mapping in _iterate_mappings(content):
        entries = {
            _strip_compile_prefix(key): value
            for key, value in mapping.items()
            if isinstance(key, str)
        }
        prefixes = _find_prefixes(entries, expected_keys)
        unclaimed_tensors: StateDict = {
            key: value
            for key, value in entries.items()
            if isinstance(value, Tensor) and value.ndim and not key.startswith(prefixes)
        }
        for prefix in prefixes:
            longer_prefixes = tuple(other for other in prefixes if len(other) > len(prefix))
            state_dicts[path + prefix] = unclaimed_tensors | {
                key.removeprefix(prefix): value
                for key, value in entries.items()
                if key.startswith(prefix) and not key.startswith(longer_prefixes)
            }
    return state_dicts


def _select_prefix(prefixes: list[str], key: str | None, origin: PathLike) -> str:
    """Return the prefix that starts with `key`; by default, that of the unaveraged weights."""
    listing = " and ".join(repr(prefix.rstrip(".")) for prefix in prefixes)
    if key is not None:
        matches = [prefix for prefix in prefixes if prefix.startswith(f"{key.rstrip('.')}.")]
    else:
        unaveraged = [prefix for prefix in prefixes if not _AVERAGED_WEIGHTS_NAME.search(prefix)]
        candidates = unaveraged or prefixes
        defaults = [name for name in candidates if name.replace("module.", "") in _DEFAULT_PREFIXES]
        matches = defaults[:1] or candidates
    if len(matches) != 1:
        raise InputError(
            f"checkpoint {origin} has weights under {listing}: select one with "
            "Victim(model, checkpoint_key=...)"
        )
    if key is None and len(prefixes) > 1:
        message = "checkpoint %s has weights under %s. Taking %r; checkpoint_key= selects another"
        _logger.warning(message, origin, listing, matches[0].rstrip("."))
    return matches[0]

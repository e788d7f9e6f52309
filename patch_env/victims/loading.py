"""Loads the `model` argument of `Victim`: a name, a file, a module or a callable."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from patch_env.errors import InputError
from patch_env.victims import zoo
from patch_env.victims.checkpoints import load_weights, read_tensors
from patch_env.victims.loaded_model import LoadedModel, LoadOptions

_ONNX_SUFFIXES = (".onnx", ".ort")
_MODEL_SUFFIXES = (*_ONNX_SUFFIXES, ".pt2", ".pt", ".pth", ".ckpt", ".safetensors")
_OVERRIDABLE_FIELDS = ("mean", "std", "channels", "channel_order", "output")


def is_model_file(name: str) -> bool:
    """Whether `name` is a path, as opposed to a model's name or `module:attribute`."""
    has_prefix = re.match(r"[\w.]{2,}:", name)  # One letter would be a Windows drive.
    return name.lower().endswith(_MODEL_SUFFIXES) and not has_prefix


def get_model_name(model: str | Callable[..., object]) -> str:
    return model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)


def load_victim_model(model: str | Callable[..., object], options: LoadOptions) -> LoadedModel:
    """Load `model` and its checkpoint. Each of `options` overrides what the model declares."""
    is_file = isinstance(model, str) and is_model_file(model)
    if options.output_name is not None and not is_file:
        raise InputError(f"output_name applies only to ONNX files; got {get_model_name(model)}")
    if not isinstance(model, str):
        loaded = _wrap_callable(model, options)
    elif is_file:
        loaded = _load_file(Path(model).expanduser(), options)
    else:
        loaded = zoo.load_model(model, options.checkpoint is None, options)
        loaded = replace(loaded, output="logits", is_named=True)

    if getattr(loaded.function, "num_classes", None) == 0:
        raise InputError(
            f"victim {get_model_name(model)} has no classifier head, so it returns features. "
            "Name a fine-tuned model, or pass Victim(name, checkpoint=..., classes=...)"
        )
    if options.checkpoint is not None:
        load_weights(
            loaded.module,
            read_tensors(options.checkpoint, "checkpoint"),
            options.checkpoint,
            options.checkpoint_key,
            loaded.training_only_prefixes,
        )
    if loaded.is_named:
        loaded.module.eval().requires_grad_(False)
    overrides = {name: getattr(options, name) for name in _OVERRIDABLE_FIELDS}
    return replace(
        loaded, **{name: value for name, value in overrides.items() if value is not None}
    )


def _wrap_callable(model: Callable[..., object], options: LoadOptions) -> LoadedModel:
    if isinstance(model, list | tuple):
        raise InputError(
            f"victim must be one model; got a list of {len(model)}. "
            "Only the envs and train take a list of models"
        )
    if not callable(model):
        raise InputError(f"victim must be a name, a module or a callable; got {model!r}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    # Loading a checkpoint must not overwrite the weights of the user's module.
    return LoadedModel(model if options.checkpoint is None else copy.deepcopy(model))


def _load_file(path: Path, options: LoadOptions) -> LoadedModel:
    if path.suffix.lower() == ".pt2":
        raise InputError(
            f"victim {path} can only be read by running pickled code: export it as ONNX"
        )
    if path.suffix.lower() not in _ONNX_SUFFIXES:
        raise InputError(
            f"victim {path} is not ONNX. Name its model, and pass the file as checkpoint"
        )
    if not path.is_file():
        raise InputError(f"victim {path} does not exist")
    from patch_env.victims.onnx_file import load_onnx_file  # Other victims never need its imports.

    return load_onnx_file(path, options)

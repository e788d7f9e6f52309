"""The registry of models by name."""

import re

import torch

from patch_env.defences.catalogue import HARDENED
from patch_env.errors import DownloadError, InputError
from patch_env.victims.hardened_models import load_hardened_model
from patch_env.victims.loaded_model import LoadedModel, LoadOptions
from patch_env.victims.timm_models import load_timm_model
from patch_env.victims.torchvision_models import load_torchvision_model

PAPER_VICTIMS = {
    "resnet50": "timm:resnet50.tv_in1k",
    "densenet121": "timm:densenet121.tv_in1k",
    "resnext50": "timm:resnext50_32x4d.tv_in1k",
    "mobilenet_v2": "torchvision:mobilenet_v2",
}
PAPER_SURROGATE_MODEL = "timm:vgg19.tv_in1k"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

LOADERS_BY_PREFIX = {
    "timm": load_timm_model,
    "torchvision": load_torchvision_model,
    "defence": load_hardened_model,
}
"""The loader for each prefix of a model's name."""

_ALIASES = PAPER_VICTIMS | {name: f"defence:{name}" for name in HARDENED}


def is_published(name: str) -> bool:
    """Whether `name` is one of the libraries' own models, as opposed to a user's code or files."""
    return name in _ALIASES or bool(re.fullmatch(r"(timm|torchvision):[\w.]+", name))


def load_model(
    name: str, pretrained: bool = True, options: LoadOptions | None = None
) -> LoadedModel:
    """Build a model by name. Without `pretrained`, its weights are random."""
    library, _, model_name = _ALIASES.get(name, name).partition(":")
    if library not in LOADERS_BY_PREFIX:
        raise InputError(
            f"victim must be one of {', '.join(_ALIASES)}, timm:NAME, torchvision:NAME, "
            f"an .onnx file, module:name, a module or a callable; got {name!r}"
        )
    with torch.random.fork_rng(devices=[]):  # Initialising layers advances the global generator.
        try:
            return LOADERS_BY_PREFIX[library](model_name, pretrained, options or LoadOptions())
        except InputError:
            raise
        except Exception as error:  # Hubs and their HTTP clients share no base class.
            reason = " ".join((str(error) or repr(error)).split())
            raise DownloadError(
                f"the weights of victim {name!r} could not be downloaded ({reason}). "
                "Check the network, or pass a file: Victim(name, checkpoint=PATH)"
            ) from error

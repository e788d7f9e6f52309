"""The published models that were trained as defences."""

import sys
from contextlib import suppress
from pathlib import Path

import torch
from platformdirs import user_cache_path

from patch_env.defences.catalogue import HARDENED
from patch_env.defences.denoising import DenoisingResNet
from patch_env.errors import InputError, require_choice
from patch_env.inputs.downloads import open_staging_directory
from patch_env.inputs.images import ResizeConfig
from patch_env.victims.checkpoints import load_weights, read_tensors
from patch_env.victims.loaded_model import LoadedModel, LoadOptions
from patch_env.victims.torchvision_models import load_torchvision_model


def load_hardened_model(name: str, pretrained: bool, options: LoadOptions) -> LoadedModel:
    require_choice("defence", name, HARDENED)
    if name == "denoise":
        model = LoadedModel(
            DenoisingResNet(), framing=ResizeConfig((224, 224), interpolation="bicubic")
        )
    else:
        model = load_torchvision_model("resnet50", False, LoadOptions() if pretrained else options)
    if pretrained:
        load_weights(model.module, _download_checkpoint(HARDENED[name]), name)
    return model


def _download_checkpoint(url: str) -> object:
    """Return the tensors at `url`, through the user's cache. A damaged download is not cached."""
    path = user_cache_path("patchattack-gym", ensure_exists=True) / Path(url).name
    with suppress(InputError):
        return read_tensors(path, "checkpoint")
    with open_staging_directory(path) as staging_directory:
        staged_path = staging_directory / path.name
        torch.hub.download_url_to_file(url, str(staged_path), progress=sys.stderr.isatty())
        try:
            content = read_tensors(staged_path, "checkpoint")
        except InputError as error:
            raise OSError("the file was truncated or damaged") from error
        staged_path.replace(path)
    return content

"""timm's classifiers, with the preprocessing that their configuration declares."""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from patch_env.errors import InputError, format_error
from patch_env.inputs.class_files import read_classes
from patch_env.inputs.classes import Classes, get_imagenet_classes
from patch_env.inputs.images import ResizeConfig, to_size
from patch_env.victims.loaded_model import LoadedModel, LoadOptions
from patch_env.victims.torchvision_models import (
    create_unknown_model_error,
    find_torchvision_framing,
)

_LOCAL_PREFIX = "local-dir:"
_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_TORCHVISION_TAG = re.compile(r"tv\d*_in1k")


def load_timm_model(name: str, pretrained: bool, options: LoadOptions) -> LoadedModel:
    """`name` is a current or deprecated timm name, `hf-hub:REPOSITORY` or `local-dir:PATH`."""
    import timm  # Slow to import, and users' own victims do not need it.
    from huggingface_hub import constants as hub

    # Its sockets overflow on a timeout of over 24 days, which some mirrors advise.
    hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, 86_400)
    name = _resolve_name(name)
    try:
        network = _create_network(name, pretrained, options)
    except Exception as error:
        if not name.startswith(_LOCAL_PREFIX):
            raise
        raise InputError(f"victim timm:{name} cannot be loaded: {format_error(error)}") from error

    config = timm.data.resolve_model_data_config(network)
    channels = options.channels or config["input_size"][0]
    mean = config["mean"]
    std = config["std"]
    if channels == 1:  # As timm's data loader does for a grayscale model.
        mean = (fmean(mean),)
        std = (fmean(std),)
    classes = _get_classes(network)
    if pretrained and classes is None and "clip" in name and not name.startswith(_LOCAL_PREFIX):
        network.num_classes = 0  # Its last layer projects to an embedding.
    return LoadedModel(network, mean, std, _get_framing(network, config), classes, channels)


def _resolve_name(name: str) -> str:
    """Return `name` in the form that `timm.create_model` takes without a warning."""
    import timm

    if name.startswith(_LOCAL_PREFIX):
        return f"{_LOCAL_PREFIX}{Path(name.removeprefix(_LOCAL_PREFIX)).expanduser()}"
    if name.startswith(_HUB_PREFIXES):
        return name
    replacements = timm.models.get_deprecated_models()
    architecture, _, tag = name.partition(".")
    if current_name := replacements.get(architecture):
        name = f"{current_name.partition('.')[0]}.{tag}" if tag else current_name
    known_names = [*timm.list_models(), *timm.list_models(include_tags=True)]
    if name not in known_names:
        raise create_unknown_model_error("timm", name, known_names)
    return name


def _create_network(name: str, pretrained: bool, options: LoadOptions) -> Any:
    import timm

    arguments: dict[str, Any] = {}
    if options.class_count and not pretrained:
        arguments["num_classes"] = options.class_count
    if options.channels:
        arguments["in_chans"] = options.channels
    network: Any = timm.create_model(name, pretrained=pretrained, **arguments)
    # Only models with a fixed input size accept `img_size`, and only a built model says which.
    config = network.pretrained_cfg
    is_resized = options.size not in (None, tuple(config["input_size"][1:]))
    if is_resized and config.get("fixed_input_size"):
        return timm.create_model(name, pretrained=pretrained, img_size=options.size, **arguments)
    return network


def _get_framing(network: Any, config: dict[str, Any]) -> ResizeConfig:
    """`config` is timm's data configuration of `network`."""
    border = tuple(round(255 * value) for value in (*config["mean"],) * 3)[:3]
    size = to_size(config["input_size"][1:])
    framing = ResizeConfig(
        size, config["crop_pct"], config["interpolation"], config["crop_mode"], border
    )
    if not _TORCHVISION_TAG.fullmatch(network.pretrained_cfg.get("tag") or ""):
        return framing
    # For torchvision's weights timm lists the training size, and bicubic resizing for some.
    framing = find_torchvision_framing(network.pretrained_cfg.get("url")) or framing
    return replace(framing, interpolation="bilinear", border=border)


def _get_classes(network: Any) -> Classes | None:
    import timm

    if names := network.pretrained_cfg.get("label_names"):
        return read_classes(names)
    subset = timm.data.infer_imagenet_subset(network)
    return get_imagenet_classes(subset) if subset else None

"""torchvision's classifiers, with the preprocessing that their weights declare."""

import difflib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patch_env.errors import InputError
from patch_env.inputs.images import ResizeConfig
from patch_env.victims.loaded_model import LoadedModel, LoadOptions

if TYPE_CHECKING:
    from torchvision.models import WeightsEnum


def create_unknown_model_error(library: str, name: str, known_names: Sequence[str]) -> InputError:
    suggestions = difflib.get_close_matches(name, known_names)
    hint = f". Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    return InputError(f"victim must name a {library} classifier; got {name!r}{hint}")


def load_torchvision_model(name: str, pretrained: bool, options: LoadOptions) -> LoadedModel:
    """`name` is an architecture, optionally with its weights, as in `resnet50.IMAGENET1K_V2`."""
    from torchvision import models  # Slow to import.

    architecture, _, tag = name.partition(".")
    weights = _get_weights(architecture, tag)
    framing = _get_framing(weights)
    if options.channels == 1:
        raise InputError(f"channels must be 3 for torchvision's {architecture}; got 1")

    arguments: dict[str, object] = {}
    training_only_prefixes: tuple[str, ...] = ()
    if options.class_count and not pretrained:
        arguments["num_classes"] = options.class_count
    # With weights, torchvision sets these itself. A checkpoint needs the same network.
    if not pretrained and architecture in ("googlenet", "inception_v3"):
        arguments |= {"transform_input": True, "aux_logits": False, "init_weights": False}
        training_only_prefixes = ("aux1.", "aux2.", "AuxLogits.")
    if architecture.startswith("vit_"):
        height, width = options.size or framing.size
        if height != width or (pretrained and (height, width) != framing.size):
            raise InputError(
                f"size must be {framing.size[0]} for torchvision's {architecture}, or square "
                f"with a checkpoint; got {options.size}"
            )
        arguments["image_size"] = height

    network = models.get_model(architecture, weights=weights if pretrained else None, **arguments)
    transforms = weights.transforms()
    return LoadedModel(
        network,
        transforms.mean,
        transforms.std,
        framing,
        channels=3,
        training_only_prefixes=training_only_prefixes,
    )


def find_torchvision_framing(url: str | None) -> ResizeConfig | None:
    """Return the resize and crop of the weights that torchvision publishes at `url`, if any."""
    from torchvision import models

    for architecture in models.list_models(models):
        for weights in models.get_model_weights(architecture):
            if weights.url == url:
                return _get_framing(weights)
    return None


def _get_weights(architecture: str, tag: str) -> WeightsEnum:
    from torchvision import models

    architectures = models.list_models(models)
    if architecture not in architectures:
        raise create_unknown_model_error("torchvision", architecture, architectures)
    releases = models.get_model_weights(architecture).__members__
    if not tag:  # The paper's weights are now called V1, and are no longer the default.
        return releases.get("IMAGENET1K_V1", releases["DEFAULT"])
    if tag not in releases:
        known_names = [f"{architecture}.{release}" for release in releases]
        raise create_unknown_model_error("torchvision", f"{architecture}.{tag}", known_names)
    return releases[tag]


def _get_framing(weights: WeightsEnum) -> ResizeConfig:
    transforms = weights.transforms()
    side = transforms.crop_size[0]
    return ResizeConfig(
        (side, side), side / transforms.resize_size[0], transforms.interpolation.value
    )

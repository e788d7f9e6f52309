"""Grad-CAM: which positions of an image contribute to a model's top class."""

from contextlib import ExitStack

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional

from patch_env.errors import InputError
from patch_env.inputs.images import ImageLike, to_pil
from patch_env.patches import to_bytes, to_unit
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.gradients import compute_gradient
from patch_env.victims.lookup import VictimLike, as_victim
from patch_env.victims.victim import Victim


@reset_torch_modes(gradients=True)
def compute_grad_cam(
    victim: Victim, images: Tensor, layer: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """Return unscaled maps [batch, height, width] at `layer`, and the top classes [batch].

    By default `layer` is the last one whose output has more than one position. A `layer` that is
    passed must belong to `victim.network`.
    """
    features: Tensor | None = None

    def record_features(module: nn.Module, inputs: object, output: object) -> None:
        nonlocal features
        if isinstance(output, Tensor) and output.ndim == 4 and output[0, 0].numel() > 1:
            features = output

    with ExitStack() as hooks:
        for module in victim.network.modules() if layer is None else [layer]:
            hooks.enter_context(module.register_forward_hook(record_features))
        top_logits, top_classes = victim.logits(images.clone().requires_grad_()).max(1)
    if features is None or len(features) != len(images):
        raise InputError("Grad-CAM needs a convolutional torch module, and one batch of images")
    weights = compute_gradient(top_logits, features).mean((2, 3), keepdim=True)
    return (weights * features.detach()).sum(1).relu(), top_classes


def to_attention_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return `maps` resized to `size`, each scaled to [0, 1]. A constant map becomes all 1."""
    maps = functional.interpolate(maps[:, None], size, mode="bilinear")[:, 0]
    low = maps.amin((1, 2), keepdim=True)
    high = maps.amax((1, 2), keepdim=True)
    return torch.where(high - low > 1e-6 * high, (maps - low) / (high - low), 1)


def heat_map(image: ImageLike, victim: VictimLike = "resnet50") -> Image.Image:
    """Return the victim's crop of `image`, overlaid with its Grad-CAM map, from blue to red."""
    victim = as_victim(victim).create_snapshot()
    pixels = victim.prepare(image)
    maps, _ = compute_grad_cam(victim, to_unit(pixels[None]))
    intensity = Image.fromarray(
        to_bytes(to_attention_maps(maps, pixels.shape[1:])[0]).cpu().numpy()
    )
    return Image.blend(to_pil(pixels), ImageOps.colorize(intensity, "navy", "red", "yellow"), 0.5)

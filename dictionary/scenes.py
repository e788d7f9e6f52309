"""Expectation over transformation: patches pasted at random onto backgrounds, differentiably."""

import torch
from torch import Tensor
from torch.nn import functional

from patch_env.config import Config


class Jitter(Config):
    """The ranges of a pasted patch's random transformations. Manifests store these field names.

    Attributes:
        scale: the side is multiplied by a factor within 1 +- scale.
        angle: the maximum rotation in either direction, in radians.
        crop: the fraction of the texture's side that the patch shows.
        color: the maximum change of contrast. Each channel also shifts by up to half of it.
    """

    scale: float = 0
    angle: float = 0
    crop: float = 1
    color: float = 0


def paste_textures(
    textures: Tensor, sides: Tensor, backgrounds: Tensor, jitter: Jitter, rng: torch.Generator
) -> Tensor:
    """Return each background with its texture pasted at a random position.

    Args:
        textures: [batch, 3, texture side, texture side].
        sides: [batch], each patch's side in pixels before `jitter`.
        backgrounds: [batch, 3, height, width].
    """
    batch_size, _, height, width = backgrounds.shape
    device = backgrounds.device

    def sample_uniform(*shape: int) -> Tensor:
        """Return [batch, *shape] in [-1, 1)."""
        return torch.rand(batch_size, *shape, generator=rng, device=device) * 2 - 1

    image_size = torch.tensor([width, height], device=device)
    sides = sides * (1 + jitter.scale * sample_uniform())
    max_corner = (image_size - sides[:, None]).clamp(min=0)
    # An integer corner keeps a patch sharp when it is neither scaled nor rotated.
    corner = ((sample_uniform(2) + 1) / 2 * (max_corner + 1)).floor().minimum(max_corner)
    centre = corner + sides[:, None] / 2
    angle = jitter.angle * sample_uniform()
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)

    # `patch_grid` maps each image pixel to patch coordinates, in which the patch is [-1, 1]^2.
    image_to_patch = rotation / sides[:, None, None]
    translation = image_to_patch @ (image_size - 2 * centre)[:, :, None]
    affine = torch.cat([image_to_patch * image_size, translation], 2)
    patch_grid = functional.affine_grid(affine, list(backgrounds.shape), align_corners=False)
    is_inside_patch = patch_grid.abs().amax(3)[:, None] <= 1

    texture_grid = patch_grid * jitter.crop + sample_uniform(1, 1, 2) * (1 - jitter.crop)
    patches = _sample_grid(textures, texture_grid)
    contrast_change = (patches - 0.5) * sample_uniform(1, 1, 1)
    channel_shift = sample_uniform(3, 1, 1) / 2
    patches = patches + jitter.color * (contrast_change + channel_shift)
    return torch.where(is_inside_patch, patches, backgrounds)


def _sample_grid(textures: Tensor, grid: Tensor) -> Tensor:
    device = "cpu" if grid.is_mps else grid.device  # MPS has no backward pass for grid_sample.
    samples = functional.grid_sample(
        textures.to(device), grid.to(device), padding_mode="border", align_corners=False
    )
    return samples.to(grid.device)

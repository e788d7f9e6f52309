"""Layouts as the tensors that the prior takes: unique patches, and indices into them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.strategies.learned.layouts import FIELDS, compute_visible_fractions
from patch_env.spaces.texture import TextureSpace


@dataclass(frozen=True)
class EncodedLayouts:
    """Layouts on each of a batch of images.

    Attributes:
        patches: [images, patches, 5], the unique patches of an image's layouts, padded with zeros.
        patch_indices: int [images, layouts, slots], each layout's patches.
        visible_fractions: [images, layouts, slots], of each of those.
        dimensions: [images, 3], the image's height and width and the patch's side, in pixels.
        observed_count: the prior gives each layout's covariance with this many first ones.
        anchor_count: the kernel is evaluated against this many first patches. They include the
            observed layouts' patches, and all but one of each other layout's.
    """

    patches: Tensor
    patch_indices: Tensor
    visible_fractions: Tensor
    dimensions: Tensor
    observed_count: int
    anchor_count: int

    @classmethod
    def from_dense(cls, patches: Tensor, visible_fractions: Tensor, dimensions: Tensor) -> Self:
        """Return layouts that are all observed. `visible_fractions` is from `to_dense`."""
        _, layout_count, patch_count = visible_fractions.shape
        slot_count = int(visible_fractions.count_nonzero(2).max())
        slot_fractions, patch_indices = visible_fractions.topk(slot_count)
        return cls(patches, patch_indices, slot_fractions, dimensions, layout_count, patch_count)

    def to_dense(self, slot_values: Tensor) -> Tensor:
        """Return [images, count, patches] from [images, count, slots], for the first layouts."""
        image_count, layout_count, _ = slot_values.shape
        dense = slot_values.new_zeros(image_count, layout_count, self.patches.shape[1])
        return dense.scatter_add_(2, self.patch_indices[:, :layout_count], slot_values)


def encode_layout_batch(
    layouts: np.ndarray,
    space: TextureSpace,
    observed_count: int,
    dtype: torch.dtype,
    min_patch_count: int = 0,
) -> EncodedLayouts:
    """Encode `layouts`, int [images, layouts, slots, 5], as floats of `dtype`."""
    image_count = len(layouts)
    image_indices = np.arange(image_count)[:, None, None]
    shape = (image_count, *space.sizes)
    codes = np.ravel_multi_index((image_indices, *layouts.transpose(3, 0, 1, 2)), shape)
    unique_codes, unique_indices = np.unique(codes, return_inverse=True)
    owners, *fields = np.unravel_index(unique_codes, shape)

    # Number each image's patches from 0, anchors first. `owners` is sorted.
    is_anchor = _find_anchors(unique_indices, observed_count)
    numbers = np.empty_like(owners)
    order = np.lexsort((~is_anchor, owners))
    numbers[order] = np.arange(len(owners)) - owners.searchsorted(owners)
    patches = np.zeros((image_count, max(numbers.max() + 1, min_patch_count), len(fields)))
    patches[owners, numbers] = np.stack(fields, 1)

    visible_fractions = compute_visible_fractions(np.concatenate(layouts), space.side)
    height, width = (count + space.side - 1 for count in space.sizes[FIELDS.place])
    return EncodedLayouts(
        patches=torch.from_numpy(patches).to(dtype),
        patch_indices=torch.from_numpy(numbers[unique_indices]),
        visible_fractions=torch.from_numpy(visible_fractions.reshape(codes.shape)).to(dtype),
        dimensions=torch.tensor([[height, width, space.side]] * image_count, dtype=dtype),
        observed_count=observed_count,
        anchor_count=int(numbers[is_anchor].max(initial=0)) + 1,
    )


def encode_layouts(
    layouts: np.ndarray, space: TextureSpace, min_patch_count: int = 0
) -> EncodedLayouts:
    """Encode one image's layouts [layouts, slots, 5] for training: all observed, in float32."""
    return encode_layout_batch(layouts[None], space, len(layouts), torch.float32, min_patch_count)


def _find_anchors(unique_indices: np.ndarray, observed_count: int) -> np.ndarray:
    """Return bool [unique patches], for `unique_indices` [images, layouts, slots]."""
    is_anchor = np.zeros(unique_indices.max() + 1, bool)
    is_anchor[unique_indices[:, :observed_count]] = True
    last_unobserved = np.where(is_anchor[unique_indices], -1, unique_indices).max(2, keepdims=True)
    is_anchor[unique_indices[unique_indices != last_unobserved]] = True
    return is_anchor

"""PatchCleanser's masks as a torchvision v2 transform, for users' own training loops."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.errors import InputError
from patch_env.hardening.masks import paint_masks, sample_defence_masks
from patch_env.inputs.image_batches import convert_pixels
from patch_env.patches import to_bytes
from patch_env.victims.zoo import IMAGENET_MEAN


class RandomMasks(v2.Transform):
    """Covers each image with two or three random masks of PatchCleanser.

    It takes RGB PIL images, and uint8 or float tensors [..., 3, height, width], of which each image
    gets its own masks. Other inputs pass through. It draws from torch's global generator.

    Args:
        area: of the patch to certify against, in percent of the image.
        fill: the masks' colour, as one number or RGB, in [0, 1]. The defence uses the mean of the
            model's normalisation, so pass that before `Normalize`, and 0 after it.
    """

    def __init__(self, area: float = 2, fill: float | Sequence[float] = IMAGENET_MEAN) -> None:
        super().__init__()
        self.area = area
        self.fill = fill
        self._defence = PatchCleanser(area)
        color = torch.as_tensor(fill, dtype=torch.float32).flatten()
        if len(color) not in (1, 3) or not ((color >= 0) & (color <= 1)).all():
            raise InputError(f"fill must be one number or three, in [0, 1]; got {fill!r}")
        self._color = to_bytes(color).expand(3)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if isinstance(inpt, Image.Image):
            return functional.to_pil_image(self._mask_images(functional.pil_to_tensor(inpt)))
        if isinstance(inpt, tv_tensors.Image | tv_tensors.Video):
            return tv_tensors.wrap(self._mask_images(inpt.as_subclass(Tensor)), like=inpt)
        return inpt if isinstance(inpt, tv_tensors.TVTensor) else self._mask_images(inpt)

    def _mask_images(self, images: Tensor) -> Tensor:
        is_supported_type = images.is_floating_point() or images.dtype == torch.uint8
        if images.ndim < 3 or images.shape[-3] != 3 or not is_supported_type:
            raise InputError(
                "RandomMasks takes uint8 or float RGB images [..., 3, height, width]; "
                f"got {images.dtype} {list(images.shape)}"
            )
        batch = images.reshape(-1, *images.shape[-3:]).clone()
        boxes = self._defence.compute_mask_boxes(images.shape[-2:])
        sampled = sample_defence_masks(boxes, torch.ones(len(batch), len(boxes)))
        color = convert_pixels(self._color, images.dtype)
        return paint_masks(batch, sampled, color).reshape(images.shape)

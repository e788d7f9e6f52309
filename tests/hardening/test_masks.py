"""The recipes' masks, and the torchvision transform."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import tv_tensors

from patch_env import InputError, RandomMasks, Victim
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.hardening.masks import sample_cutout_masks
from patch_env.hardening.recipes import RECIPES
from patch_env.hardening.trainable import TrainableModel

SIDE = 20
BOXES = PatchCleanser(4).compute_mask_boxes((SIDE, SIDE))


def choose_masks(recipe_name, model, pixels):
    victim = Victim(model, size=SIDE, output="logits")
    recipe = RECIPES[recipe_name](victim, TrainableModel(victim, pixels[:2]), BOXES)
    labels = torch.zeros(len(pixels), dtype=torch.int64, device=victim.device)
    generator = torch.Generator().manual_seed(0)
    return recipe.choose_masks(np.arange(len(pixels)), pixels, labels, generator)


def create_red_detector():
    convolution = nn.Conv2d(3, 2, 1, bias=False)
    convolution.weight.data = torch.tensor([[1.0, -1, 0], [0, 0, 0]])[..., None, None]
    return nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.PReLU())


def create_images(count):
    """Return black images with a red square in the bottom left corner."""
    pixels = torch.zeros(count, 3, SIDE, SIDE, dtype=torch.uint8)
    pixels[:, 0, -6:, :6] = 255
    return pixels


def compute_corner_fraction(boxes):
    """Return the fraction of images whose first mask overlaps the red square."""
    tops = boxes[:, 0, 0]
    lefts = boxes[:, 0, 1]
    return np.mean((tops + 6 > SIDE - 6) & (lefts < 6))


def test_guided_masks_cover_the_evidence():
    boxes = choose_masks("guided", create_red_detector(), create_images(100))
    assert compute_corner_fraction(boxes) > 0.8
    assert set(boxes.any(2).sum(1).tolist()) == {2, 3}


def test_guided_masks_are_uniform_without_a_feature_map():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 2))
    boxes = choose_masks("guided", model, create_images(400))
    assert compute_corner_fraction(boxes) == pytest.approx(6 / 36, abs=0.05)


def test_greedy_cutout_finds_both_regions_of_evidence():
    pixels = create_images(2)
    pixels[:, 0, :6, -6:] = 150
    boxes = choose_masks("greedy", create_red_detector(), pixels)
    assert boxes[0].tolist() == [[14, 0, 6, 6], [0, 14, 6, 6]]


def test_cutout_masks_have_128_of_224_pixels_unless_clipped():
    boxes = sample_cutout_masks(500, (224, 224), torch.Generator().manual_seed(0))
    assert boxes[..., 2:].max() == 128
    assert boxes[..., 2:].min() == 64
    assert boxes[..., :2].min() == 0
    assert (boxes[..., :2] + boxes[..., 2:]).max() == 224


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_the_transform_paints_two_or_three_of_the_defences_masks(dtype):
    images = torch.zeros(8, 3, SIDE, SIDE, dtype=dtype)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        masked = RandomMasks(4, fill=(1, 0, 0))(images)
    assert not images.any()
    assert not masked[:, 1:].any()
    assert masked.max() == (255 if dtype == torch.uint8 else 1)
    assert len(masked.float().unique(dim=0)) == 8
    for is_masked in masked[:, 0] > 0:
        assert 6 * 6 < is_masked.sum() <= 3 * 6 * 6
        union = torch.zeros_like(is_masked)
        for top, left, height, width in BOXES:
            region = (slice(top, top + height), slice(left, left + width))
            union[region] |= is_masked[region].all()
        assert torch.equal(union, is_masked)


def test_the_transform_keeps_types_and_passes_other_inputs_through():
    segmentation = tv_tensors.Mask(torch.zeros(SIDE, SIDE))
    sample = {
        "pil": Image.new("RGB", (SIDE, SIDE)),
        "image": tv_tensors.Image(torch.zeros(3, SIDE, SIDE)),
        "segmentation": segmentation,
        "label": 3,
    }
    masked = RandomMasks(4)(sample)
    assert {color for _, color in masked["pil"].getcolors()} == {(0, 0, 0), (124, 116, 104)}
    assert isinstance(masked["image"], tv_tensors.Image)
    assert masked["image"].any()
    assert masked["segmentation"] is segmentation
    assert masked["label"] == 3


def test_invalid_arguments_of_the_transform_raise():
    with pytest.raises(InputError, match="fill"):
        RandomMasks(fill=128)
    with pytest.raises(InputError, match="RGB images"):
        RandomMasks()(torch.zeros(1, SIDE, SIDE))

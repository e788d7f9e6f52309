"""PatchCleanser, against a reference that computes every pair of masks."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mask_pairs import (
    DEFENCE,
    MASK_COUNT,
    MEAN,
    PATCH_SIDE,
    SIDE,
    BrightestChannel,
    compute_pair_labels,
    create_defended_victim,
    create_image,
    find_majority,
    predict_from_table,
)

from patch_env import InputError, Victim, attack
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.patches import Canvas, Patches, paint_canvases
from patch_env.scoring.selection import certify, create_scorer
from patch_env.victims.lookup import as_victim


def test_predictions_and_certificates_follow_the_papers_procedure(backend):
    victim = create_defended_victim(backend)
    outcomes = set()
    for seed in range(30):
        canvas = Canvas(create_image(seed, seed % 5))
        table = compute_pair_labels(seed, seed % 5)
        label = predict_from_table(table)
        is_certified = bool((table == 0).all())
        assert (
            create_scorer(victim).score([canvas], Patches.create_empty()).logits.argmax() == label
        )
        assert certify(victim, canvas, 0) == is_certified
        if backend == "eager":
            assert victim.predict(canvas.pixels).argmax() == label
        outcomes.add((is_certified, label == find_majority(table)))
    assert outcomes == {(True, True), (False, True), (False, False)}


def test_the_highest_class_wins_a_tie_for_the_majority():
    def classify_by_mask_position(images):
        """Class 1 or 2 under one mask, by its half of the image; class 0 under two."""
        is_masked = images.abs().amax(1) < 0.01
        top_area, bottom_area = (half.sum((1, 2)) for half in is_masked.chunk(2, 1))
        labels = torch.where(top_area > bottom_area, 1, 2)
        return labels.where(top_area + bottom_area <= 6 * 6, 0)

    victim = as_victim(Victim(classify_by_mask_position, classes=3, mean=MEAN), defence=DEFENCE)
    pixels = create_image()
    masks = victim.defence.create_masks((SIDE, SIDE), victim.mean_color)
    one_mask_images = paint_canvases([Canvas(pixels)] * MASK_COUNT, masks) / 255
    assert victim.inner.logits(one_mask_images).argmax(1).bincount().tolist() == [0, 18, 18]
    assert victim.predict(pixels).argmax() == 2


def test_no_patch_at_any_position_changes_a_certified_image():
    victim = create_defended_victim()
    canvas = Canvas(create_image())
    corners = product(range(SIDE - PATCH_SIDE + 1), repeat=2)
    boxes = np.array([[(top, left, PATCH_SIDE, PATCH_SIDE)] for top, left in corners])
    green = torch.tensor([0, 255, 0], dtype=torch.uint8).view(3, 1, 1)
    patches = Patches(boxes, green.expand(len(boxes), 1, 3, 1, 1))
    canvases = [canvas] * len(patches)
    assert certify(victim, canvas, 0)
    assert (victim.inner.logits(paint_canvases(canvases, patches) / 255).argmax(1) == 1).all()
    assert (create_scorer(victim).score(canvases, patches).logits.argmax(1) == 0).all()


def test_a_random_or_undefended_victim_gets_no_certificate():
    def add_imperceptible_noise(images):
        return images + 1e-6 * torch.rand_like(images)

    canvas = Canvas(create_image())
    assert certify(create_defended_victim(defence=[DEFENCE, torch.clone]), canvas, 0)
    assert not certify(
        create_defended_victim(defence=[DEFENCE, add_imperceptible_noise]), canvas, 0
    )
    assert not certify(create_defended_victim(defence=None), canvas, 0)


@pytest.mark.parametrize("invalid_logit", [torch.nan, torch.inf])
def test_invalid_logits_under_one_mask_raise(invalid_logit):
    def classify_unless_corner_is_masked(images):
        is_masked = images[:, :, -1, -1].abs().amax(1, keepdim=True) < 0.01
        return torch.where(is_masked, invalid_logit, torch.tensor([9.0, 0.0]))

    victim = Victim(classify_unless_corner_is_masked, mean=MEAN, output="logits")
    victim = as_victim(victim, defence=DEFENCE)
    with pytest.raises(InputError, match="NaN"):
        victim.predict(create_image())
    with pytest.raises(InputError, match="NaN"):
        certify(victim, Canvas(create_image()), 0)


@pytest.mark.parametrize(
    ("mean", "std", "channel_order", "expected_color"),
    [
        (None, None, "rgb", [124, 116, 104]),
        (None, 0.5, "rgb", [124, 116, 104]),
        (0, 1, "rgb", [124, 116, 104]),
        (None, 0.5, "bgr", [124, 116, 104]),
        (0.2, None, "rgb", [51, 51, 51]),
        ((0.2, 0.4, 0.6), None, "rgb", [51, 102, 153]),
        ((0.2, 0.4, 0.6), None, "bgr", [153, 102, 51]),
    ],
)
def test_masks_have_the_mean_color_or_else_imagenets(mean, std, channel_order, expected_color):
    corner_colors = set()

    def record_corner_colors(images):
        corner_colors.update(map(tuple, (255 * images[:, :, 0, 0]).round().tolist()))
        return images

    victim = Victim(
        BrightestChannel(), mean=mean, std=std, channel_order=channel_order, output="logits"
    )
    white_image = torch.full((3, SIDE, SIDE), 255, dtype=torch.uint8)
    as_victim(victim, defence=[DEFENCE, record_corner_colors]).predict(white_image)
    assert corner_colors == {(255, 255, 255), tuple(expected_color)}


@settings(derandomize=True, deadline=None)
@given(st.integers(16, 300), st.integers(16, 300), st.floats(0.1, 5))
def test_every_position_of_the_patch_is_under_a_mask(height, width, area):
    boxes = PatchCleanser(area).compute_mask_boxes((height, width))
    patch_side = int((height * width * area / 100) ** 0.5)
    assert len(boxes) <= MASK_COUNT
    for axis, length in enumerate((height, width)):
        starts = boxes[:, axis]
        ends = starts + boxes[:, axis + 2]
        assert starts.min() == 0
        assert ends.max() == length
        positions = np.arange(length - patch_side + 1)[:, None]
        assert ((starts <= positions) & (positions + patch_side <= ends)).any(1).all()


def test_the_masks_are_the_papers_at_224_pixels():
    boxes = PatchCleanser(2).compute_mask_boxes((224, 224))
    assert boxes[1].tolist() == [0, 33, 64, 64]
    assert boxes[-1].tolist() == [160, 160, 64, 64]


def test_an_env_gets_only_labels_and_counts_the_forward_passes():
    victim = create_defended_victim()
    env = gym.make("patch_env:MonochromePatch-v0", victim=victim, image=create_image(), patches=1)
    env.reset()
    *_, info = env.step([0, 0, 1, 1])
    assert info["margin"] == -1
    assert env.unwrapped.oracle.queries == 1
    assert env.unwrapped.oracle.forward_passes == MASK_COUNT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"defence": "patchcleanser,area=100"}, "would cover the whole image"),
        ({"defence": "patchcleanser,area=0"}, "percentage above 0"),
        ({"defence": "patchcleanser,size=2"}, "must be one of 'area'"),
        ({"defence": "lgs+patchcleanser"}, "must be the first defence"),
        ({"defence": "patchcleanser", "preset": "LaVAN_4%"}, "no gradient"),
    ],
)
def test_invalid_settings_raise(arguments, message):
    with pytest.raises(InputError, match=message):
        attack(create_image(), BrightestChannel(), **{"preset": "MPA_RGB"} | arguments)

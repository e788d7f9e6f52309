"""`lavan_search`, `adaptive`, and the rule that ends a stalled attack."""

import numpy as np
import pytest
import torch
from mask_pairs import (
    DEFENCE,
    MEAN,
    BrightestChannel,
    compute_pair_labels,
    create_image,
    predict_from_table,
)
from tiny import SIDE, RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack
from patch_env.agents.attack import attack_task
from patch_env.agents.experiment import create_experiment
from patch_env.agents.settings import AttackSettings
from patch_env.agents.strategies.white_box.mask_geometry import compute_hidden_fractions
from patch_env.agents.strategies.white_box.positions import compute_window_means
from patch_env.agents.white_box import DRAW_COUNT
from patch_env.boxes import compute_coverage
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.inputs.hints import AttackHints
from patch_env.inputs.tasks import Task
from patch_env.patches import Patches


def run_attack(image, victim, hints=None, **settings):
    experiment = create_experiment(AttackSettings(victim=victim, **settings))
    return attack_task(experiment, Task(image, 0, 1, hints=hints or AttackHints()))


def run_lavan(agent="lavan_search", victim=None, **settings):
    victim = victim or Victim(RedRegionClassifier(), backend="eager")
    settings = {"preset": "LaVAN_10px", "budget": 40} | settings
    return run_attack(create_dark_image(), victim, agent=agent, **settings)


def test_the_position_search_breaks_an_image_that_the_corner_does_not():
    assert not run_lavan("lavan").success
    result = run_lavan()
    assert result.success
    assert result.white_box
    assert result.queries == result.first_success
    assert result.area == 100 / SIDE**2


def test_lavan_takes_a_fixed_position():
    result = run_lavan("lavan,position=[30,8]")
    assert result.success
    assert result.patches[0]["box"] == [30, 8, 10, 10]


def test_a_hint_leads_to_a_position_that_has_no_gradient_on_the_clean_image():
    def classify(images):
        brightness = (images[:, :, 4:8, 40:44] - 0.3).relu().mean((1, 2, 3))
        return torch.stack([torch.full_like(brightness, 0.1), brightness], 1)

    victim = Victim(classify, output="logits")
    gray_patch = Patches(np.array([[[4, 40, 4, 4]]]), torch.full((1, 1, 3, 4, 4), 85).byte())
    assert not run_lavan(victim=victim).success
    assert run_lavan(victim=victim, hints=AttackHints(patches=(gray_patch,))).success


@pytest.mark.parametrize(
    "image_filter",
    [lambda images: (8 * images).round() / 8, lambda images: np.round(8 * images.numpy()) / 8],
    ids=["zero gradient", "NumPy"],
)
def test_the_gradient_passes_straight_through_a_filter_without_one(image_filter):
    assert run_lavan(defence=image_filter).success


def test_a_filter_with_a_gradient_keeps_it():
    assert run_lavan(defence=lambda images: images.flip(2)).success


def test_a_random_defence_is_attacked_on_the_mean_of_its_draws():
    def add_noise(images):
        return images + 0.02 * torch.randn(len(images), 1, 1, 1)

    assert run_lavan(defence=add_noise).success
    victim = Victim(RedRegionClassifier(50), backend="eager")
    failure = run_lavan(victim=victim, defence=add_noise, budget=6, stall_queries=2)
    assert failure.queries == 6
    assert failure.gradient_calls == 7 * DRAW_COUNT  # With the gradient of the clean image.


@pytest.mark.parametrize("logit_scale", [0.01, 100])
def test_only_an_attack_that_is_far_from_success_ends_at_a_stall(logit_scale):
    def count_queries(confidence, **settings):
        model = RedRegionClassifier(confidence)
        victim = Victim(lambda images: logit_scale * model(images), output="logits")
        result = run_lavan(victim=victim, budget=60, stall_queries=30, targeted=True, **settings)
        assert not result.success
        return result.queries

    # The reddest patch gives the target a logit of 5.4.
    assert count_queries(50) == 30
    assert count_queries(5.6) == 60
    assert count_queries(50, agent="patch_rs", preset="Pixel_10", feedback="label") == 60


def test_windows_are_averaged_from_their_top_left_pixel():
    values = np.random.default_rng(0).random((7, 9))
    for side in (1, 2, 3, 4, 7):
        expected = np.lib.stride_tricks.sliding_window_view(values, (side, side)).mean((2, 3))
        np.testing.assert_allclose(compute_window_means(values, side), expected)


def test_hidden_fractions_are_those_of_the_painted_masks():
    size = (20, 30)
    boxes = PatchCleanser(4).compute_mask_boxes(size)
    coverage = compute_coverage(boxes[:, None], *size)
    expected = [compute_window_means(mask.astype(float), 6) for mask in coverage]
    np.testing.assert_allclose(compute_hidden_fractions(boxes, size, 6), expected, atol=1e-6)


def run_adaptive(image, has_gradients=True, **settings):
    model = BrightestChannel()
    function = model if has_gradients else lambda images: model(images.detach())
    victim = Victim(function, mean=MEAN, std=0.5, output="logits", backend="eager")
    settings = {"preset": "LaVAN_4%", "budget": 100 if has_gradients else 800} | settings
    return run_attack(image, victim, defence=DEFENCE, agent="adaptive", **settings)


def list_uncertified_images(count):
    """Return images of class 0 behind the defence, each with a wrong pair of masks."""
    tables = ((seed, compute_pair_labels(seed, 2)) for seed in range(100))
    seeds = (seed for seed, table in tables if table.any() and predict_from_table(table) == 0)
    return [create_image(next(seeds), 2) for _ in range(count)]


@pytest.mark.parametrize("has_gradients", [True, False])
def test_the_adaptive_attack_breaks_uncertified_images(has_gradients):
    for image in list_uncertified_images(3):
        result = run_adaptive(image, has_gradients)
        assert result.success
        assert result.area == 0.04
        assert bool(result.gradient_calls) == has_gradients


def test_the_adaptive_attack_never_breaks_a_certified_image():
    assert not compute_pair_labels(0, 0).any()
    result = run_adaptive(create_image())
    assert result.status == "failure"
    assert result.queries == 1
    # A wrong hint makes it win the majority, which the second round overrules.
    wrong_hints = AttackHints(vulnerable_masks=tuple(range(36)))
    result = run_adaptive(create_image(), hints=wrong_hints, budget=40)
    assert result.status == "failure"
    assert result.queries == 40


@pytest.mark.parametrize("targeted", [False, True])
def test_the_adaptive_attack_breaks_a_certified_image_above_the_certified_area(targeted):
    result = run_adaptive(create_image(), preset="LaVAN_7px", targeted=targeted)
    assert result.success
    assert result.prediction in ([1] if targeted else [1, 2])


@pytest.mark.parametrize(
    ("agent", "defence", "message"),
    [("adaptive", None, "pass defence=patchcleanser"), ("lavan_search", DEFENCE, "agent=adaptive")],
)
def test_an_agent_for_another_defence_raises(agent, defence, message):
    with pytest.raises(InputError, match=message):
        attack(create_image(), BrightestChannel(), agent=agent, defence=defence)

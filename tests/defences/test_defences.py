"""Filters, and the `defence` argument."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from networks import (
    MixedLayerNetwork,
    assert_matches_eager,
    create_victim,
    sample_candidates,
    sample_canvas,
)
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import InputError, attack
from patch_env.cli import main
from patch_env.defences.smoothing import smooth_local_gradients
from patch_env.scoring.selection import create_scorer
from patch_env.victims.lookup import as_victim

SMALL_CNN = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_smoothing_follows_its_formula_up_to_the_edges():
    rng = np.random.default_rng(0)
    image = 0.5 + 0.02 * rng.random((3, 44, 51))
    image[:, -9:, -9:] = rng.random((3, 9, 9))
    gray = np.tensordot([0.299, 0.587, 0.114], image, 1)
    vertical = np.diff(gray, axis=0, append=gray[-1:])
    horizontal = np.diff(gray, axis=1, append=gray[:, -1:])
    magnitude = np.hypot(vertical, horizontal)
    magnitude = (magnitude - magnitude.min()) / np.ptp(magnitude)
    thresholded = np.zeros_like(gray)
    for top in range(0, 40, 10):
        for left in range(0, 50, 10):
            window = np.s_[top : top + 15, left : left + 15]
            if magnitude[window].mean() > 0.1:
                thresholded[window] = magnitude[window]
    assert thresholded[-3:, -3:].any()
    assert not thresholded[:20].any()
    smoothed = smooth_local_gradients(torch.tensor(image[None]))[0]
    assert np.allclose(smoothed, image * (1 - np.minimum(2.3 * thresholded, 1)), atol=1e-4)


def test_a_filtered_victim_reads_neither_cached_activations_nor_cached_logits():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    undefended = create_victim(MixedLayerNetwork(), "incremental")
    defended = as_victim(undefended, defence="lgs")
    canvas = sample_canvas(rng)
    candidates = sample_candidates(rng, [canvas])

    unfiltered = create_scorer(undefended).score(*candidates)
    assert unfiltered.passes.sum() == 7  # The extra pass cached the unfiltered activations.
    filtered = create_scorer(defended).score(*candidates)
    assert (filtered.logits - unfiltered.logits).abs().max() > 0.01
    assert_matches_eager(defended, *candidates)
    assert_matches_eager(defended, *sample_candidates(rng, [canvas]))
    assert_matches_eager(undefended, *candidates)


def test_every_env_applies_a_defence(kind):
    env_id, arguments = kind

    def get_reward(defence):
        changes = {"image": 20 * create_dark_image(), "defence": defence, "step": "all"}
        env = gym.make(env_id, **arguments | changes)
        env.reset()
        _, reward, *_ = env.step(env.action_space.nvec // 2)
        return reward

    assert get_reward("lgs") != get_reward(None)


def test_lavan_attacks_through_smoothing():
    assert attack(
        create_dark_image(), RedRegionClassifier(), preset="LaVAN_48", defence="lgs"
    ).success


def test_the_attack_command_stores_the_defence_and_draws_grad_cam_through_it(tmp_path):
    options = [f"--victim={__name__}:SMALL_CNN", "--defence=lgs", "--preset=MPA_RGB", "--budget=2"]
    assert main(["attack", *options, "--grad-cam", f"--out={tmp_path}"]) == 0
    assert json.loads((tmp_path / "run.json").read_text())["defences"] == ["lgs"]
    with Image.open(next(tmp_path.glob("before-after*.png"))) as figure:
        assert figure.height > figure.width * 0.7  # It has two rows.


@pytest.mark.parametrize(
    ("victim", "defence", "message"),
    [
        ("resnet50", "blur", "defence must be one of"),
        ("resnet50", "shape+denoise", "a model of its own"),
        ("densenet121", "shape", "a model of its own"),
    ],
)
def test_an_invalid_stack_raises(victim, defence, message):
    with pytest.raises(InputError, match=message):
        as_victim(victim, defence=defence)

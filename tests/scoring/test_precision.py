"""bfloat16 guides a search, and never decides a success."""

import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import timm
import torch
import torchvision
from networks import (
    MixedLayerNetwork,
    create_victim,
    initialise_batch_norms,
    sample_candidates,
    sample_canvas,
)
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack, torch_state
from patch_env.cli import main
from patch_env.oracle.task_scorer import MIN_ERROR_SAMPLES
from patch_env.scoring.policy import BackendPolicy
from patch_env.scoring.selection import create_scorer

needs_bfloat16 = pytest.mark.skipif(
    not torch_state.has_bfloat16(torch.device("cpu")), reason="needs a CPU with bfloat16"
)


@pytest.fixture
def emulated_bfloat16(monkeypatch):
    monkeypatch.setattr(torch_state, "has_bfloat16", lambda device: True)


def classify_with_bfloat16_error(images):
    """`RedRegionClassifier`, except that under autocast it always predicts class 1."""
    error = torch.tensor([0, 99 if torch.is_autocast_enabled("cpu") else 0, 0])
    return RedRegionClassifier()(images).float() + error


def test_a_success_ends_an_episode_only_if_float32_agrees(emulated_bfloat16):
    victim = Victim(classify_with_bfloat16_error, precision="bfloat16")
    arguments = {"image": create_dark_image(), "color": "rgb", "stop_at_success": True}
    envs = gym.make_vec("patch_env:MonochromePatch-v0", 2, victim=victim, **arguments)
    envs.reset()
    _, _, terminated, _, info = envs.step([[0, 0, 1, 1, 0, 0, 0], [24, 2, 44, 22, 255, 0, 0]])
    assert terminated.tolist() == [False, True]
    assert info["success"].tolist() == [False, True]
    assert info["margin"][0] < 0
    assert envs.oracle.queries == 2
    assert envs.oracle.forward_passes == 4
    assert envs.oracle.ledger().label == 0


def classify_by_first_pixel(images):
    """The margin is the first pixel's red level less 100.3. Under autocast it is 0.5 too high."""
    margins = 255 * images[:, 0, 0, 0] - 100.3 + 0.5 * torch.is_autocast_enabled("cpu")
    return torch.stack([torch.zeros_like(margins), margins], 1)


def test_float32_confirms_only_best_results_and_successes_within_the_error(emulated_bfloat16):
    victim = Victim(classify_by_first_pixel, output="logits", precision="bfloat16")
    arguments = {"image": create_dark_image(), "color": "rgb", "patches": 1, "step": "all"}
    env = gym.make("patch_env:MonochromePatch-v0", victim=victim, **arguments)
    oracle = env.unwrapped.oracle

    def query(red_level, side=9):
        """Return the margin and the forward passes of a square on the first pixel."""
        env.reset()
        earlier_passes = oracle.forward_passes
        *_, info = env.step([0, 0, side, side, red_level, 0, 0])
        return round(info["margin"], 1), oracle.forward_passes - earlier_passes

    assert [query(150) for _ in range(MIN_ERROR_SAMPLES)] == [(49.7, 2)] * MIN_ERROR_SAMPLES
    assert query(140) == (40.2, 1)
    assert query(101) == (0.7, 2)
    assert query(100) == (-0.3, 2)
    assert query(140, side=5) == (39.7, 2)


def test_a_run_stores_its_precision_and_resumes_only_with_it(
    emulated_bfloat16, tiny_by_name, task_list, tmp_path, capsys
):
    directory = tmp_path / "run"
    options = [f"--tasks={task_list}", "--preset=MPA_RGB", "--budget=9", f"--out={directory}"]
    assert main(["bench", *options, "--precision=bfloat16"]) == 0
    lines = (directory / "results.jsonl").read_text().splitlines()
    assert {json.loads(line)["precision"] for line in lines} == {"bfloat16"}
    assert json.loads((directory / "run.json").read_text())["precision"] == "bfloat16"
    capsys.readouterr()
    assert main(["bench", *options]) == 2
    assert "stored precision='bfloat16'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "preset", "expected"),
    [
        ({"precision": "bfloat16"}, "MPA_RGB", "bfloat16"),
        ({"precision": "bfloat16"}, "LaVAN_2%", "float32"),
        ({}, "MPA_RGB", "float32"),
    ],
)
def test_a_result_has_the_precision_that_was_used(emulated_bfloat16, arguments, preset, expected):
    victim = Victim(RedRegionClassifier(), **arguments)
    assert attack(create_dark_image(), victim, preset=preset, budget=2).precision == expected


def test_an_unknown_precision_raises():
    with pytest.raises(InputError, match="precision must be one of"):
        Victim(RedRegionClassifier(), precision="half")


def test_bfloat16_without_hardware_support_raises(monkeypatch):
    monkeypatch.setattr(torch_state, "has_bfloat16", lambda device: False)
    with pytest.raises(InputError, match="needs hardware that has it"):
        attack(create_dark_image(), RedRegionClassifier(), precision="bfloat16")


@needs_bfloat16
@pytest.mark.parametrize(
    "create_model",
    [
        MixedLayerNetwork,
        torchvision.models.resnet18,
        lambda: timm.create_model("densenet121", block_config=(2, 3), growth_rate=16),
    ],
)
def test_the_engine_in_bfloat16_approximates_the_model(create_model):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = initialise_batch_norms(create_model())
    victim = create_victim(model, "incremental", mean=0.4, std=0.25)
    candidates = sample_candidates(rng, [sample_canvas(rng)])
    approximate = create_scorer(victim, "bfloat16").score(*candidates)
    exact = create_scorer(victim, "float32").score(*candidates)
    assert approximate.passes.sum() == 7  # One pass fills the activation cache.
    assert 1e-5 < (approximate.logits - exact.logits).norm() / exact.logits.norm() < 0.03


@needs_bfloat16
@pytest.mark.parametrize(
    ("policy_changes", "batch_size", "uses_bfloat16"),
    [
        pytest.param({}, 4, True, id="compute-bound"),
        pytest.param({}, 3, False, id="small batch"),
        pytest.param({"layer_cost": 1e9}, 4, False, id="light layers"),
        pytest.param({"min_multiplications": 1e9}, 4, False, id="no engine"),
    ],
)
def test_new_images_use_bfloat16_only_where_it_is_faster(policy_changes, batch_size, uses_bfloat16):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    policy = replace(BackendPolicy(min_multiplications=0, layer_cost=0), **policy_changes)
    victim = Victim(MixedLayerNetwork(), output="logits", incremental=True, device="cpu")
    canvases = [sample_canvas(rng) for _ in range(batch_size)]
    _, patches = sample_candidates(rng, canvases, batch_size)
    approximate = create_scorer(victim, "bfloat16", policy=policy).score(canvases, patches)
    exact = create_scorer(victim, "float32", policy=policy).score(canvases, patches)
    assert approximate.logits.equal(exact.logits) != uses_bfloat16
    assert (approximate.logits - exact.logits).norm() / exact.logits.norm() < 0.03
    # What was scored in float32 is not computed again to confirm it.
    assert exact.passes.any() == uses_bfloat16


def test_a_small_module_is_not_autocast_on_a_cpu(emulated_bfloat16):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    victim = create_victim(MixedLayerNetwork(), "eager", device="cpu")
    candidates = sample_candidates(rng, [sample_canvas(rng)])
    exact = create_scorer(victim, "float32").score(*candidates)
    assert create_scorer(victim, "bfloat16").score(*candidates).logits.equal(exact.logits)

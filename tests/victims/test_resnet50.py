"""Rewards, preprocessing and attacks on the paper's ResNet-50 weights."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import patch_env
from patch_env.inputs.images import get_sample_image_path
from patch_env.patches import to_unit
from patch_env.victims.lookup import as_victim

pytestmark = pytest.mark.download

ENV_ARGUMENTS = ("label", "target", "color", "texture_class")


def test_rewards_match_the_authors_program(shared):
    for line in (shared / "rewards/cases.jsonl").read_text().splitlines():
        case = json.loads(line)
        arguments = {key: case[key] for key in ENV_ARGUMENTS if key in case}
        if "texture_class" in case:
            arguments["dictionary"] = shared / "paper-textures"
        image = shared / "rewards" / case["image"]
        actions = case["actions"]
        env = gym.make(f"patch_env:{case['env']}", image=image, patches=len(actions), **arguments)
        env.reset()
        total_reward = 0
        for action in actions:
            _, reward, _, _, info = env.step(action)
            total_reward += reward
        tolerance = 0.05 if case.get("color") == "gray" else 0.01
        assert total_reward == pytest.approx(case["reward"], abs=tolerance)
        assert round(info["area"] * 224**2) == case["area_pixels"]


def test_preprocessing_matches_torchvision():
    original = Image.open(get_sample_image_path())
    rotated = original.transpose(Image.Transpose.ROTATE_90)
    for image in (original, rotated, original.resize((33, 32))):
        expected = transforms.CenterCrop(224)(transforms.Resize(256)(image))
        assert np.array_equal(as_victim("resnet50").prepare(image).permute(1, 2, 0), expected)


def test_default_env_scores_incrementally_and_matches_eager_float32():
    envs = gym.make_vec("patch_env:MonochromePatch-v0", 8, patches=1, render_mode="rgb_array")
    envs.reset()
    corners = np.array([[0, 0], [0, 180], [180, 180], [70, 90]])
    corners = np.concatenate([corners, corners[::-1] // 2 + 3])
    *_, info = envs.step(np.concatenate([corners, corners + 43], axis=1))
    victim = as_victim("resnet50")
    task = envs.oracle.ledger()
    assert "cat" in victim.classes.get_name(task.label)
    assert envs.oracle.forward_passes == 9  # One fills the cache.
    images = to_unit(torch.tensor(np.stack(envs.render())).permute(0, 3, 1, 2))
    expected = (1 - victim.logits(images).softmax(1)[:, task.label]).log()
    assert info["log_score"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_success_holds_when_its_png_is_read_back(tmp_path):
    result = patch_env.attack(preset="MPA_RGB", budget=16, agent="random")
    result.image.save(tmp_path / "adversarial.png")
    repeat = patch_env.attack(tmp_path / "adversarial.png", label=result.label, preset="MPA_RGB")
    assert result.status == "success"
    assert result.queries == 16
    assert repeat.status == "already_wrong"
    assert repeat.queries == 0

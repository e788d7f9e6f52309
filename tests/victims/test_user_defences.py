"""A user's own input filter as a defence."""

import gymnasium as gym
import pytest
import torch
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack
from patch_env.cli import main

SETTINGS = {"preset": "MPA_RGB", "budget": 40, "agent": "random"}


def scale_with_numpy(images):
    return images.detach().numpy() / 2


def test_black_box_attack_needs_no_gradient_through_the_defence(backend):
    expected = attack(
        create_dark_image(), lambda images: RedRegionClassifier()(images / 2), **SETTINGS
    )
    victim = Victim(RedRegionClassifier(), backend=backend)
    result = attack(create_dark_image(), victim, defence=scale_with_numpy, **SETTINGS)
    assert result.patches == expected.patches
    assert result.reward == pytest.approx(expected.reward)


def test_white_box_attack_requires_a_gradient_through_the_defence():
    with pytest.raises(InputError, match="no gradient"):
        attack(
            create_dark_image(), RedRegionClassifier(), defence=scale_with_numpy, preset="LaVAN_2%"
        )


def test_defence_that_changes_the_shape_raises():
    with pytest.raises(InputError, match="must return floats in"):
        attack(
            create_dark_image(),
            RedRegionClassifier(),
            defence=lambda images: images[..., 1:],
            **SETTINGS,
        )


def test_random_defence_is_drawn_again_for_a_repeated_candidate(backend):
    envs = gym.make_vec(
        "patch_env:MonochromePatch-v0",
        2,
        victim=Victim(RedRegionClassifier(), backend=backend),
        defence=lambda images: images * torch.rand_like(images),
        image=create_dark_image(),
        patches=1,
    )
    envs.reset()
    distinct_rewards = set()
    for _ in range(2):
        _, rewards, *_ = envs.step([[30, 8, 38, 16]] * 2)
        distinct_rewards.update(rewards)
    assert len(distinct_rewards) == 4


def test_replay_never_imports_the_defence_that_a_run_names(
    task_list, tmp_path, tiny_by_name, capsys
):
    options = [f"--tasks={task_list}", "--preset=MPA_RGB", "--budget=8"]
    assert main(["bench", "--defence=torch:sin", *options, f"--out={tmp_path / 'run'}"]) == 0
    assert main(["replay", str(tmp_path / "run"), f"--out={tmp_path / 'replay'}"]) == 2
    assert "is not a published model" in capsys.readouterr().err

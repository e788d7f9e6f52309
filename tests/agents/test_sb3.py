"""Stable-Baselines3 on our envs, as per-image agents, and as stored policies."""

import copy
import json
from contextlib import closing
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, SB3VecEnv, Victim, attack, train
from patch_env.agents.learning.stored_policy import TrainedPolicy
from patch_env.patches import Canvas


def get_reset_indices(envs):
    return [info["index"] for info in envs.reset_infos]


@pytest.mark.parametrize("episode_arguments", [{}, {"step": "coordinate", "observation": "dict"}])
def test_the_vec_env_equals_sb3s_own_with_one_victim_call_a_step(
    kind, task_list, episode_arguments
):
    env_id, arguments = kind
    arguments = arguments | episode_arguments | {"image": None, "tasks": task_list}
    reference_envs = make_vec_env(env_id, 3, seed=5, env_kwargs=arguments)
    model = CountingClassifier()
    envs = SB3VecEnv(gym.make_vec(env_id, 3, **arguments | {"victim": model}))
    for seed in range(8):  # Cache the clean predictions, so that later calls are only queries.
        envs.seed(seed)
        envs.reset()
    envs.seed(5)
    envs.action_space.seed(0)
    np.testing.assert_equal(envs.reset(), reference_envs.reset())

    episode_count = 0
    while episode_count < 4:
        actions = np.array([envs.action_space.sample() for _ in range(3)])
        previous_calls = model.call_count
        observations, rewards, dones, infos = envs.step(actions)
        expected_observations, expected_rewards, expected_dones, expected_infos = (
            reference_envs.step(actions)
        )
        np.testing.assert_equal(observations, expected_observations)
        np.testing.assert_equal(dones, expected_dones)
        assert rewards == pytest.approx(expected_rewards, abs=1e-5)
        assert get_reset_indices(envs) == get_reset_indices(reference_envs)
        if not dones.all():
            assert model.call_count == previous_calls
            continue
        assert model.call_count == previous_calls + 1
        for info, expected_info in zip(infos, expected_infos, strict=True):
            for key in ("terminal_observation", "is_success", "area", "index"):
                np.testing.assert_equal(info[key], expected_info[key])
            assert info["episode"]["l"] == expected_info["episode"]["l"]
        episode_count += 1

    assert envs.oracle.queries == sum(
        oracle.queries for oracle in reference_envs.get_attr("oracle")
    )


def test_options_masks_commit_and_evaluation_reach_the_envs(task_list):
    arguments = {
        "victim": RedRegionClassifier(),
        "tasks": task_list,
        "color": "rgb",
        "step": "coordinate",
    }
    envs = SB3VecEnv(gym.make_vec("patch_env:MonochromePatch-v0", 2, **arguments))
    envs.set_options([{"index": 3}, {"index": 1}])
    envs.reset()
    assert get_reset_indices(envs) == [3, 1]
    assert [mask.sum() for mask in envs.env_method("action_masks")] == [SIDE, SIDE]

    envs.env_method("commit", [0, 0, 1, 1, 9, 9, 9], 3)
    assert len(envs.oracle.ledger(3).committed) == 1

    model = MaskablePPO("MlpPolicy", envs, n_steps=21, batch_size=42, n_epochs=1, device="cpu")
    model.learn(42)
    assert envs.oracle.queries == 2
    mean_return, _ = evaluate_policy(model, envs, 2)
    assert mean_return < 0


@pytest.fixture
def texture_env(textures):
    """An env's id and arguments."""
    arguments = {
        "victim": RedRegionClassifier(),
        "image": create_dark_image(),
        "dictionary": textures,
    }
    return "patch_env:TexturePatch-v0", arguments


def test_ppo_learns_on_a_single_env(texture_env):
    env_id, arguments = texture_env
    env = gym.make(env_id, **arguments)
    PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0, device="cpu").learn(32)
    assert env.unwrapped.oracle.queries == 32


def test_ppo_learns_on_an_env_in_a_subprocess(texture_env):
    env_id, arguments = texture_env
    envs = make_vec_env(env_id, 1, env_kwargs=arguments, vec_env_cls=SubprocVecEnv)
    with closing(envs):
        model = PPO("MlpPolicy", envs, n_steps=16, batch_size=16, n_epochs=1, device="cpu")
        model.learn(16)
    assert len(model.ep_info_buffer) == 16


def test_an_agent_stops_at_the_first_success_and_logs_its_losses(textures, tmp_path):
    settings = {"agent": "ppo", "preset": "TPA_N4_4%", "dictionary": textures}
    result = attack(create_dark_image(), RedRegionClassifier(4), 1, logdir=tmp_path, **settings)
    assert result.success
    assert result.queries - result.first_success < 16  # Less than one batch.
    assert "train/entropy_loss" in EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ("dqn,action=continuous", "Agents that take it: ppo, a2c, sac, td3, recurrent_ppo"),
        ("ppo,speed=2", "no setting 'speed'"),
        ("ppo,batch_size=1", "rejects its settings"),
        ("cmaes,speed=2", "settings: batch"),
        ("policy", "missing a required argument: 'path'"),
    ],
)
def test_an_invalid_agent_setting_is_named(agent, message):
    with pytest.raises(InputError, match=message):
        attack(create_dark_image(), RedRegionClassifier(), preset="MPA_RGB", agent=agent)


@pytest.fixture(scope="module")
def policy_directory(textures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("policy")
    settings = {"victim": RedRegionClassifier(), "dictionary": textures, "preset": "TPA_N2_4%"}
    train([create_dark_image(0), create_dark_image(1)], directory, 2, envs=2, budget=2, **settings)
    return directory


def test_a_policy_raises_on_another_patch_count(policy_directory, textures):
    settings = {"agent": f"policy,path={policy_directory}", "dictionary": textures}
    with pytest.raises(InputError, match="another space: stored patches=2, requested patches=3"):
        attack(create_dark_image(), RedRegionClassifier(), preset="TPA_N3_4%", **settings)


def test_a_policy_raises_on_another_patch_area(policy_directory, textures):
    settings = {"agent": f"policy,path={policy_directory}", "dictionary": textures}
    with pytest.raises(InputError, match="another space: stored sizes="):
        attack(create_dark_image(), RedRegionClassifier(), preset="TPA_N2_2%", **settings)


@pytest.mark.parametrize(
    ("algorithm", "preset"),
    [
        ("recurrent_ppo", "TPA_N1_4%"),
        ("maskable_ppo", "MonochromePatch-v0,patches=1,patch_area=0.1"),
        ("dqn", "TPA_N1_4%"),
        ("sac", "TPA_N1_4%"),
    ],
)
def test_a_policy_chooses_the_same_position_at_another_image_size(
    algorithm, preset, textures, tmp_path
):
    settings = {"preset": preset, "budget": 1, "dictionary": textures if "TPA" in preset else None}
    images = [create_dark_image(0), create_dark_image(1)]
    train(
        images, tmp_path, 2, envs=2, algorithm=algorithm, victim=RedRegionClassifier(), **settings
    )

    def classify(images):
        return torch.tensor([[1.0, 0, -1]]).repeat(len(images), 1)

    def find_patch_centre(side):
        victim = Victim(classify, size=side)
        image = np.zeros((side, side, 3), np.uint8)
        # The seed of an attack depends on its pixels, so both sizes get one sampler's draws.
        with mock.patch.object(Canvas, "create_generator", lambda *_: np.random.default_rng(0)):
            (patch,) = attack(image, victim, agent=f"policy,path={tmp_path}", **settings).patches
        corner, sides = np.reshape(patch["box"], (2, 2))
        return (corner + sides / 2) / side

    assert find_patch_centre(2 * SIDE) == pytest.approx(find_patch_centre(SIDE), abs=1.5 / SIDE)


def test_a_policy_raises_on_other_textures_of_the_same_shape(policy_directory, textures, tmp_path):
    for path in textures.rglob("*.png"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        Image.open(path).rotate(90).save(tmp_path / path.relative_to(textures))
    settings = {"agent": f"policy,path={policy_directory}", "preset": "TPA_N2_4%"}
    with pytest.raises(InputError, match="another space: stored dictionary="):
        attack(create_dark_image(), RedRegionClassifier(), dictionary=tmp_path, **settings)


def test_a_copy_of_a_policy_gives_the_same_attack(policy_directory, textures):
    policy = TrainedPolicy(policy_directory)
    settings = {"dictionary": textures, "preset": "TPA_N2_4%", "budget": 4}
    original = attack(create_dark_image(), RedRegionClassifier(), agent=policy, **settings)
    copied = attack(
        create_dark_image(), RedRegionClassifier(), agent=copy.deepcopy(policy), **settings
    )
    assert copied.patches == original.patches


def test_invalid_policy_metadata_is_named(policy_directory, tmp_path):
    content = json.loads((policy_directory / "policy.json").read_text())
    del content["training"]["queries"]
    (tmp_path / "policy.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"policy\.json is damaged: queries is required"):
        TrainedPolicy(tmp_path)

"""Envs work with Gymnasium's copies, wrappers and subprocesses."""

import copy
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector
from rollouts import MONOCHROME, make_env, make_vector_env, run_random_step, run_step
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, SB3VecEnv, Victim


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_an_env_has_its_own_oracle(kind, duplicate):
    env_id, arguments = kind
    envs = gym.make_vec(env_id, 2, **arguments | {"patches": 1})
    envs.reset(seed=0)
    actions = envs.action_space.sample()
    rewards = run_step(envs, actions).reward
    twin = duplicate(envs)
    assert np.array_equal(run_step(twin, actions).reward, rewards)
    twin.commit(actions[0])
    assert (envs.oracle.queries, twin.oracle.queries) == (2, 4)
    assert not envs.oracle.ledger().committed
    assert twin.oracle.ledger().committed
    assert np.array_equal(twin.oracle.best.image, envs.oracle.best.image)


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
@pytest.mark.parametrize("victim", [RedRegionClassifier(), Victim(RedRegionClassifier())])
def test_reading_spec_copies_neither_victim_nor_dataset(make, victim):
    tasks = [(create_dark_image(), 0)]
    arguments = copy.deepcopy(make(MONOCHROME, victim=victim, tasks=tasks).spec).kwargs
    assert arguments["victim"] is victim
    assert arguments["tasks"] is tasks


@pytest.mark.download
def test_spec_round_trips_through_json():
    victim = {"model": "timm:test_resnet.r160_in1k", "size": 64}
    env = gym.make(MONOCHROME, victim=victim, target="lionfish")
    restored = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert restored.unwrapped.oracle.ledger().target == 396
    assert restored.action_space.nvec[0] == 64


def test_episode_statistics_are_correct_under_the_default_autoreset():
    envs = make_vector_env(2, patches=1)
    assert envs.autoreset_mode == AutoresetMode.SAME_STEP
    envs = vector.RecordEpisodeStatistics(envs)
    envs.reset()
    for _ in range(3):
        step = run_random_step(envs)
        assert np.array_equal(step.info["episode"]["r"], step.reward)
        assert step.info["episode"]["l"].tolist() == [1, 1]


def test_observation_wrappers_work_under_next_step():
    envs = make_vector_env(2, autoreset_mode="next_step", observation="dict")
    envs = vector.NormalizeObservation(vector.FlattenObservation(envs))
    envs.reset()
    for _ in range(5):
        assert run_random_step(envs).observation in envs.observation_space


def test_disabled_autoreset_waits_for_a_reset_mask():
    envs = make_vector_env(2, patches=1, autoreset_mode="disabled")
    envs.reset()
    envs.step(np.zeros((2, 4), int))
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(InputError, match=r"envs \[1\] have ended"):
        envs.step(np.zeros((2, 4), int))


@pytest.mark.parametrize("reset_mask", [[1, 0], [True], [[True, False]]])
def test_a_reset_mask_must_be_one_boolean_for_each_env(reset_mask):
    with pytest.raises(InputError, match="reset_mask must be 2 booleans"):
        make_vector_env(2).reset(options={"reset_mask": reset_mask})


@pytest.mark.parametrize("seeds", [[0], [0, 1, 2]])
def test_a_seed_list_must_have_one_seed_for_each_env(seeds):
    with pytest.raises(InputError, match=r"seed must be .* each of 2 envs"):
        make_vector_env(2).reset(seed=seeds)


def test_sb3s_reset_infos_are_a_single_envs():
    arguments = {"tasks": [(create_dark_image(seed), 0) for seed in range(3)], "patches": 1}
    _, expected = make_env(**arguments).reset(options={"index": 2})
    envs = SB3VecEnv(make_vector_env(2, **arguments))
    envs.set_options({"index": 2})
    envs.reset()
    assert envs.reset_infos == [expected] * 2
    envs.step(np.zeros((2, 4), int))
    assert envs.reset_infos == [expected] * 2


ASYNC_PROGRAM = """
import gymnasium as gym, torch
from torch import nn

torch.set_num_threads(2)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
env_id = "patch_env:MonochromePatch-v0"
for context in ("fork", "forkserver"):
    options = {"context": context}
    envs = gym.make_vec(env_id, 1, "async", options, victim=model, step="all")
    envs.reset()
    envs.step_async(envs.action_space.sample())
    _, _, terminated, _, _ = envs.step_wait(60)
    print(terminated.all())
"""


def test_the_async_vector_env_does_not_hang_on_torchs_threads():
    command = [sys.executable, "-c", ASYNC_PROGRAM]
    process = subprocess.run(command, capture_output=True, timeout=180, check=True)
    assert process.stdout.split() == [b"True", b"True"]

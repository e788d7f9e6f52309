"""`TorchRLEnv` meets TorchRL's contract, and gives the vector env's transitions."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from device.fixtures import accelerator as accelerator
from rollouts import LAVAN, MONOCHROME, make_vector_env, run_step
from tiny import create_dark_image
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, check_env_specs

from patch_env import InputError
from patch_env.envs.torchrl import TorchRLEnv

ENV_COUNT = 4
ATTACK = {"episode": "attack", "max_queries": 3, "color": "rgb", "patch_area": 0.3}
TASKS = [(create_dark_image(seed), 0) for seed in range(4)]


def sample_actions(envs, step_count):
    envs.action_space.seed(0)
    return [envs.action_space.sample() for _ in range(step_count)]


def run_rollout(env, actions):
    """Take each of `actions`, while TorchRL resets the envs that end."""
    remaining_actions = iter(actions)

    def choose_action(tensordict):
        return tensordict.set("action", torch.tensor(next(remaining_actions), device=env.device))

    return env.rollout(len(actions), choose_action, break_when_any_done=False)


@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [
        (MONOCHROME, ATTACK | {"observation": "dict"}),
        (MONOCHROME, {"step": "coordinate", "observation": "image"}),
        (MONOCHROME, {"action": "continuous"}),
        (LAVAN, {}),
    ],
)
def test_torchrls_checker_passes(env_id, arguments):
    check_env_specs(TorchRLEnv(make_vector_env(ENV_COUNT, env_id, array_type="torch", **arguments)))


def assert_rollout_matches_the_vector_env(device):
    arguments = ATTACK | {"tasks": TASKS, "observation": "dict", "device": device}
    envs = make_vector_env(ENV_COUNT, **arguments)
    env = TorchRLEnv(make_vector_env(ENV_COUNT, array_type="torch", **arguments))
    env.set_seed(1)
    actions = sample_actions(envs, 7)
    rollout = run_rollout(env, actions)
    assert rollout.device == device
    assert env.oracle.queries == ENV_COUNT * len(actions)

    transitions = rollout.to("cpu", non_blocking=False).unbind(1)
    observations, _ = envs.reset(seed=1)
    for action, transition in zip(actions, transitions, strict=True):
        assert np.array_equal(transition["image"], observations["image"])
        step = run_step(envs, action)
        observations = step.observation
        result = transition["next"]
        assert np.allclose(result["reward"][:, 0], step.reward, atol=1e-6)
        assert np.array_equal(result["terminated"][:, 0], step.terminated)
        assert np.array_equal(result["truncated"][:, 0], step.truncated)
        for row in np.flatnonzero(step.terminated | step.truncated):
            assert np.array_equal(result["image"][row], step.info["final_obs"][row]["image"])
            assert result["info", "index"][row] == step.info["final_info"]["index"][row]
    assert rollout["next", "terminated"].any()
    assert rollout["next", "truncated"].any()


def test_a_rollout_matches_the_vector_env():
    assert_rollout_matches_the_vector_env(torch.device("cpu"))


def test_a_rollout_on_the_accelerator_matches_the_vector_env(accelerator):
    assert_rollout_matches_the_vector_env(accelerator)


def test_a_collector_spends_one_query_for_each_frame():
    env = TorchRLEnv(make_vector_env(ENV_COUNT, array_type="torch", **ATTACK))
    batches = list(Collector(env, frames_per_batch=16, total_frames=32))
    assert [batch.shape for batch in batches] == [(ENV_COUNT, 4)] * 2
    assert env.oracle.queries == 32


def test_a_reset_takes_options():
    env = TorchRLEnv(make_vector_env(2, tasks=TASKS, array_type="torch"))
    assert env.reset(options={"index": [3, 1]})["info", "index"].tolist() == [3, 1]


def test_torchrls_own_wrapper_takes_a_tensor_env_on_the_cpu():
    arguments = ATTACK | {"array_type": "torch", "autoreset_mode": "disabled"}
    envs = make_vector_env(ENV_COUNT, **arguments)
    actions = sample_actions(envs, 7)
    actual = run_rollout(GymWrapper(envs, categorical_action_encoding=True), actions)
    expected = run_rollout(TorchRLEnv(make_vector_env(ENV_COUNT, **arguments)), actions)
    assert torch.equal(actual["next", "observation"], expected["next", "observation"])


def test_another_env_is_rejected():
    with pytest.raises(InputError, match=r"must come straight from gym\.make_vec"):
        TorchRLEnv(gym.make_vec("CartPole-v1", 2))

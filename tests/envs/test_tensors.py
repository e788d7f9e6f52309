"""`array_type="torch"` gives the NumPy env's results, as tensors on the victim's device."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from device.fixtures import accelerator as accelerator
from gymnasium.envs.registration import load_env_creator
from rollouts import ENV_IDS, MONOCHROME, TEXTURE, make_vector_env, run_random_step, run_step
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, SB3VecEnv, Victim
from patch_env.episodes.resizing import resize_images

ENV_COUNT = 3
CPU = torch.device("cpu")
AUTORESET_MODES = ["same_step", "next_step", "disabled"]


def create_twins(env_id, device, textures, **arguments):
    """Return a NumPy and a torch env with short episodes, on four images."""
    parameters = inspect.signature(
        load_env_creator(gym.spec(env_id.removeprefix("patch_env:")).entry_point)
    ).parameters
    if "dictionary" in parameters:
        arguments["dictionary"] = textures
    if "max_steps" in parameters:
        arguments["max_steps"] = 2
    if env_id.endswith(("Attack-v0", "GridPatch-v0")):
        arguments["max_queries"] = 3
    arguments["victim"] = Victim(RedRegionClassifier(1.5), device=device)
    arguments["tasks"] = [(create_dark_image(seed), 0) for seed in range(4)]
    envs = make_vector_env(ENV_COUNT, env_id, **arguments)
    envs.action_space.seed(0)
    return envs, make_vector_env(ENV_COUNT, env_id, array_type="torch", **arguments)


def assert_equal_tensors(actual, expected, device):
    """`actual` has the structure and the values of `expected`, with floats in 32 bits."""
    if isinstance(expected, tuple):
        actual = dict(enumerate(actual))
        expected = dict(enumerate(expected))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            assert_equal_tensors(actual[name], values, device)
        return
    assert actual.device == device
    expected = expected.astype(np.float32) if expected.dtype == float else expected
    torch.testing.assert_close(actual.cpu(), torch.from_numpy(expected))


def create_final_batch(step):
    """Return the observations of a NumPy step, with each ended row's final one in its row."""
    final_rows = list(enumerate(step.info["final_obs"]))
    if not isinstance(step.observation, dict):
        return np.stack(
            [step.observation[row] if final is None else final for row, final in final_rows]
        )
    return {
        name: np.stack([values[row] if final is None else final[name] for row, final in final_rows])
        for name, values in step.observation.items()
    }


def run_in_lockstep(envs, tensor_envs, device):
    """Compare seven steps, and return the mask of ended envs after each."""
    assert_equal_tensors(tensor_envs.reset(seed=0), envs.reset(seed=0), device)
    ended_masks = []
    for _ in range(7):
        actions = envs.action_space.sample()
        expected = run_step(envs, actions)
        if "final_obs" in expected.info:
            expected.info["final_obs"] = create_final_batch(expected)
        actual = run_step(tensor_envs, torch.as_tensor(actions, device=device))
        assert_equal_tensors(actual, expected, device)
        ended_masks.append(expected.terminated | expected.truncated)
        if envs.autoreset_mode == gym.vector.AutoresetMode.DISABLED and ended_masks[-1].any():
            assert_equal_tensors(
                tensor_envs.reset(options={"reset_mask": actual.terminated | actual.truncated}),
                envs.reset(options={"reset_mask": ended_masks[-1]}),
                device,
            )
    assert tensor_envs.oracle.queries == envs.oracle.queries
    return np.array(ended_masks)


@pytest.mark.parametrize("autoreset_mode", AUTORESET_MODES)
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_every_env_runs_in_lockstep(env_id, autoreset_mode, textures):
    twins = create_twins(env_id, CPU, textures, autoreset_mode=autoreset_mode)
    assert run_in_lockstep(*twins, CPU).any()


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_every_env_runs_in_lockstep_on_the_accelerator(accelerator, env_id, textures):
    assert run_in_lockstep(*create_twins(env_id, accelerator, textures), accelerator).any()


@pytest.mark.parametrize("autoreset_mode", AUTORESET_MODES)
@pytest.mark.parametrize("observation", ["vector", "image", "dict"])
def test_envs_that_end_at_different_steps_run_in_lockstep(observation, autoreset_mode, textures):
    arguments = {"episode": "attack", "max_queries": 3, "color": "rgb", "patch_area": 0.3}
    arguments |= {"observation": observation, "autoreset_mode": autoreset_mode}
    ended_masks = run_in_lockstep(*create_twins(MONOCHROME, CPU, textures, **arguments), CPU)
    assert (ended_masks.any(1) & ~ended_masks.all(1)).any()


@pytest.mark.parametrize("observation", ["image", "dict"])
def test_images_that_the_accelerator_paints_equal_the_hosts(accelerator, observation, textures):
    arguments = {"episode": "attack", "max_queries": 3, "patches": 2, "observation": observation}
    twins = create_twins(TEXTURE, accelerator, textures, **arguments)
    assert run_in_lockstep(*twins, accelerator).any()


@pytest.mark.parametrize("size", [(224, 224), (299, 160), (64, 65), (5, 32), (128, 1000)])
def test_the_accelerator_resizes_as_the_cpu_does(accelerator, size):
    images = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 3, *size), np.uint8))
    images[0] = 255
    assert torch.equal(resize_images(images.to(accelerator), 64).cpu(), resize_images(images, 64))


def test_methods_take_and_return_tensors(accelerator, textures):
    envs, tensor_envs = create_twins(TEXTURE, accelerator, textures, step="coordinate")
    indices = torch.tensor([2, 0, 2], device=accelerator)
    assert_equal_tensors(
        tensor_envs.reset(options={"index": indices}),
        envs.reset(options={"index": [2, 0, 2]}),
        accelerator,
    )
    tensor_envs.commit(torch.tensor([30, 8, 3, 0, 0], device=accelerator), indices[0])
    envs.commit([30, 8, 3, 0, 0], 2)
    for _ in range(5):
        assert_equal_tensors(tensor_envs.action_masks(), envs.action_masks(), accelerator)
        expected = run_step(envs, [0] * ENV_COUNT)
        actual = run_step(tensor_envs, indices * 0)
    assert_equal_tensors(actual.reward, expected.reward, accelerator)
    assert actual.info["area"][0] == 2 * actual.info["area"][1]


def test_writing_to_a_reward_leaves_a_saved_observation_valid(accelerator, textures):
    _, envs = create_twins(TEXTURE, accelerator, textures)
    envs.reset(seed=0)
    step = run_random_step(envs)
    weight = torch.ones((), device=accelerator, requires_grad=True)
    loss = (weight * step.observation).sum()
    step.reward.mul_(0.1)
    loss.backward()
    assert weight.grad == step.observation.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_action_may_have_any_float_type_and_a_gradient(dtype):
    envs = make_vector_env(1, patches=1, action="continuous", array_type="torch")
    envs.reset()
    step = run_step(envs, torch.tensor([[-1, -1, 1, 1]], dtype=dtype, requires_grad=True))
    assert step.info["area"].tolist() == [1]


def test_an_invalid_tensor_action_is_rejected():
    envs = make_vector_env(1, patches=1, array_type="torch")
    envs.reset()
    with pytest.raises(InputError, match=r"action must be in .*; got \[ 0  0  0 99\]"):
        envs.step(torch.tensor([[0, 0, 0, 99]]))


def test_an_unknown_array_type_is_rejected():
    with pytest.raises(InputError, match="array_type must be one of 'numpy', 'torch'; got 'jax'"):
        make_vector_env(2, array_type="jax")


def test_sb3_rejects_a_tensor_env():
    with pytest.raises(InputError, match="takes NumPy arrays, but envs has array_type='torch'"):
        SB3VecEnv(make_vector_env(2, array_type="torch"))

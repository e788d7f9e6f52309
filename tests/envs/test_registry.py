"""Properties that every registered env with a victim has."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import load_env_creator
from gymnasium.utils.env_checker import check_env, data_equivalence
from rollouts import ENV_IDS, make_env, make_vector_env, run_random_step, run_step
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim
from patch_env.standards import STANDARDS


@pytest.fixture(params=ENV_IDS)
def env_arguments(request, textures):
    """Each id, on four small images."""
    arguments = {"env_id": request.param, "victim": Victim(RedRegionClassifier(1.5))}
    arguments["tasks"] = [(create_dark_image(seed), 0) for seed in range(4)]
    if (
        "dictionary"
        in inspect.signature(load_env_creator(gym.spec(request.param).entry_point)).parameters
    ):
        arguments["dictionary"] = textures
    return arguments


def test_the_registry_has_every_env_and_standard():
    assert len(ENV_IDS) == 6 + len(STANDARDS)


@pytest.mark.filterwarnings("error")
def test_both_checkers_pass(env_arguments):
    env = make_env(render_mode="rgb_array", **env_arguments)
    check_env(env)
    check_sb3_env(env)


def test_twin_rollouts_with_one_seed_are_equal(env_arguments):
    def run_rollout(seed):
        envs = make_vector_env(3, **env_arguments)
        envs.action_space.seed(seed)
        return (envs.reset(seed=seed), *(run_random_step(envs) for _ in range(12)))

    assert data_equivalence(run_rollout(1), run_rollout(1), exact=True)
    assert not data_equivalence(run_rollout(1), run_rollout(2))


def test_reset_and_step_give_the_same_info_keys_and_types(env_arguments):
    env = make_env(**env_arguments)
    _, reset_info = env.reset(seed=0)
    expected_types = {name: type(value) for name, value in reset_info.items()}
    assert not reset_info["scored"]
    for _ in range(4):
        query_count = env.oracle.queries
        step = run_random_step(env)
        assert {name: type(value) for name, value in step.info.items()} == expected_types
        assert step.info["scored"] == (env.oracle.queries > query_count)
        if step.terminated or step.truncated:
            env.reset()


def test_vector_info_has_the_single_envs_keys(env_arguments):
    _, single_info = make_env(**env_arguments).reset(seed=0)
    expected_keys = {prefix + name for name in single_info for prefix in ("", "_")}
    envs = make_vector_env(2, **env_arguments)
    _, reset_info = envs.reset(seed=0)
    assert reset_info.keys() == expected_keys
    assert {name for name in run_random_step(envs).info if "final" not in name} == expected_keys


def test_final_info_has_is_success():
    envs = make_vector_env(2, color="rgb", patches=1)
    envs.reset()
    step = run_step(envs, [[20, 0, 47, 30, 255, 0, 0], [0, 0, 1, 1, 0, 0, 0]])
    assert step.info["final_info"]["is_success"].tolist() == [True, False]
    assert np.all(step.info["final_info"]["_is_success"])


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_an_unknown_argument_is_named(env_id):
    with pytest.raises(InputError, match="patchs"):
        make_env(env_id, patchs=2)


@pytest.mark.parametrize("entry_point", ["entry_point", "vector_entry_point"])
def test_help_shows_the_shared_arguments_and_the_envs_own(entry_point):
    env_type = load_env_creator(getattr(gym.spec("TexturePatch-v0"), entry_point))
    parameters = inspect.signature(env_type).parameters
    assert parameters["victim"].default == "resnet50"
    assert parameters["patch_area"].default == 0.04

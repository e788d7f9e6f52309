"""`episode="attack"`: one episode is a whole attack."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st
from rollouts import TEXTURE, make_env, make_vector_env, run_random_step, run_step
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import BudgetExhausted, InputError, SB3VecEnv
from patch_env.spaces.monochrome import MonochromeSpace
from patch_env.standards import STANDARDS

CONFIGS = [
    {"episode": "attack", "max_queries": 5, "action": action, "observation": observation}
    for action, observation in itertools.product(
        ("discrete", "continuous"), ("vector", "image", "dict")
    )
]
RED_RECTANGLES = {"color": "rgb", "patches": 2, "patch_area": 0.1, "episode": "attack"}
# Red rectangles, by their distance from the region to which the victim responds.
FAR = [0, 40, 3, 43, 255, 0, 0]
NEAR = [24, 16, 29, 21, 255, 0, 0]
CENTERED = [28, 6, 40, 18, 255, 0, 0]


def start_episode(**arguments):
    env = make_env(target=1, render_mode="rgb_array", **RED_RECTANGLES | arguments)
    env.reset()
    return env


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("config", CONFIGS)
def test_both_checkers_pass_without_a_warning(kind, config):
    env_id, arguments = kind
    env = make_env(env_id, **arguments, **config, render_mode="rgb_array")
    check_env(env)
    check_sb3_env(env)


@pytest.mark.parametrize("config", CONFIGS[::2])
def test_every_interface_gives_the_same_episodes(kind, task_list, config):
    env_id, arguments = kind
    arguments = (
        arguments | config | {"image": None, "tasks": task_list, "victim": RedRegionClassifier(0.8)}
    )
    envs = gym.make_vec(env_id, 3, **arguments)
    single_envs = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": "SameStep"}, **arguments)
    sb3_envs = SB3VecEnv(gym.make_vec(env_id, 3, **arguments))
    sb3_envs.seed(5)
    observation, _ = envs.reset(seed=5)
    single_observation, _ = single_envs.reset(seed=5)
    assert data_equivalence(observation, single_observation)
    assert data_equivalence(observation, sb3_envs.reset())
    envs.action_space.seed(1)
    for _ in range(20):
        actions = envs.action_space.sample()
        step = run_step(envs, actions)
        expected = run_step(single_envs, actions)
        assert data_equivalence(step._replace(info={}), expected._replace(info={}))
        assert step.observation in envs.observation_space
        sb3_observation, _, _, infos = sb3_envs.step(actions)
        assert data_equivalence(sb3_observation, step.observation)
        assert [info.get("TimeLimit.truncated", False) for info in infos] == step.truncated.tolist()
    assert envs.oracle.queries == sb3_envs.oracle.queries == 60


def test_only_a_better_patch_is_accepted_and_other_slots_are_unchanged():
    env = start_episode()
    steps = [run_step(env, action) for action in ([1, *NEAR], [1, *FAR], [0, *FAR])]
    assert [step.info["kept"] for step in steps] == [True, False, True]
    assert [step.info["area"] * SIDE**2 for step in steps] == pytest.approx([36, 16, 52])
    expected = create_dark_image()
    expected[24:30, 16:22] = expected[0:4, 40:44] = (255, 0, 0)
    assert np.array_equal(env.render(), expected)
    env.reset()
    assert run_step(env, [0, *FAR]).info["area"] * SIDE**2 == pytest.approx(16)


def test_the_reward_is_the_gain_in_progress_minus_the_query_cost_plus_one_for_success():
    env = start_episode(max_queries=4)
    steps = [run_step(env, [0, *patch]) for patch in (FAR, NEAR, FAR, CENTERED)]
    far, near = (4 / (4 - step.info["margin"]) for step in steps[:2])
    expected = np.array([far, near - far, 0, 2 - near]) - 1 / 4
    assert [step.reward for step in steps] == pytest.approx(expected)
    assert [step.terminated for step in steps] == [False, False, False, True]
    assert not any(step.truncated for step in steps)


def test_max_queries_truncates_and_the_victim_sees_each_query():
    model = CountingClassifier(50)
    env = start_episode(victim=model, max_queries=3)
    initial_count = model.image_count
    steps = [run_step(env, [0, *FAR]) for _ in range(3)]
    assert [step.truncated for step in steps] == [False, False, True]
    assert not any(step.terminated for step in steps)
    assert model.image_count - initial_count == env.oracle.queries == 3


def test_a_step_beyond_the_budget_changes_nothing():
    env = start_episode(budget=1)
    observation = run_step(env, [0, *FAR]).observation
    with pytest.raises(BudgetExhausted):
        env.step([1, *NEAR])
    assert np.array_equal(env.episodes.observe(np.array([0]))[0], observation)


def test_the_observation_stores_the_gain_of_each_texture_and_cell(textures):
    arguments = {"dictionary": textures, "target": 1, "episode": "attack", "max_queries": 10}
    env = make_env(TEXTURE, victim=RedRegionClassifier(50), patches=2, **arguments)
    observation, _ = env.reset()
    assert not observation.any()
    actions = ([1, 0, 39, 0, 0, 0], [1, 29, 8, 3, 0, 0], [1, 0, 0, 1, 0, 0])
    first, best, last = (run_step(env, action) for action in actions)
    gains = np.diff([step.info["margin"] for step in (first, best, last)])
    increase, decrease = gains / (1 + np.abs(gains))
    fields = env.episodes.play.fields
    assert last.observation[fields.textures] == pytest.approx([0, decrease, 0, increase])
    assert last.observation[fields.cells][[0, 8]] == pytest.approx([decrease, increase])
    assert last.observation[fields.slots][5:8] == pytest.approx([30 / 40, 9 / 40, 1])
    assert last.observation[fields.filled].tolist() == [0, 1]
    assert last.observation[fields.kept].tolist() == [0]
    assert last.observation[fields.spent] == pytest.approx([0.3])


@pytest.mark.parametrize("config", CONFIGS[:3])
def test_the_clean_images_scores_do_not_leak(kind, config):
    env_id, arguments = kind
    clean = torch.tensor(create_dark_image()).permute(2, 0, 1) / 255

    def classify_clean_differently(images):
        is_clean = (images == clean).flatten(1).all(1, keepdim=True)
        return torch.where(is_clean, torch.tensor([-5.0, 1, 7]), RedRegionClassifier()(images))

    def run_rollout(victim):
        task = {"victim": victim, "image": None, "tasks": [(create_dark_image(), 0)]}
        envs = gym.make_vec(env_id, 2, **arguments | config | task)
        envs.action_space.seed(0)
        start = envs.reset(seed=0, options={"index": 0})
        return (start, *(run_random_step(envs) for _ in range(12)))

    expected = run_rollout(RedRegionClassifier())
    assert data_equivalence(run_rollout(classify_clean_differently), expected, exact=True)


@pytest.mark.parametrize("slot", [0, 1])
def test_the_best_action_holds_only_the_patches_that_were_placed(slot):
    envs = make_vector_env(2, **RED_RECTANGLES)
    envs.reset()
    envs.step([[slot, *FAR]] * 2)
    envs.step([[1 - slot, *FAR], [slot, *CENTERED]])
    assert envs.oracle.best.action.tolist() == CENTERED


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, SIDE - 1), min_size=4, max_size=4), st.integers(1, SIDE**2))
def test_a_rectangle_shrinks_about_its_centre_to_the_area_limit(action, max_pixels):
    def decode_box(area):
        space = MonochromeSpace((SIDE, SIDE), "gray", area)
        return space.decode(np.array([[action]]), np.zeros((1, 2), int)).boxes[0, 0]

    original = decode_box(None)
    shrunk = decode_box(max_pixels / SIDE**2)
    assert min(max_pixels, original[2:].prod()) / 2.01 < shrunk[2:].prod() <= max_pixels
    if original[2:].prod() <= max_pixels:
        assert np.array_equal(original, shrunk)
    assert np.abs(2 * (original[:2] - shrunk[:2]) + original[2:] - shrunk[2:]).max() <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episode": "whole"}, "episode must be"),
        ({"max_queries": 0}, "max_queries must be"),
        ({"episode": "query", "max_queries": 9}, "max_queries needs episode='attack'"),
        ({"step": "all"}, "needs step='patch'"),
        ({"stop_at_success": True}, "no stop_at_success"),
        ({"patch_area": 4}, "patch_area must be a fraction"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        start_episode(**arguments)


@pytest.mark.parametrize(("name", "standard"), STANDARDS.items())
def test_a_standard_setting_is_an_env(name, standard, textures):
    envs = make_vector_env(2, f"patch_env:{name}Attack-v0", dictionary=textures)
    assert envs.single_action_space.nvec[0] == standard.patches
    assert envs.episodes.play.max_queries == standard.queries

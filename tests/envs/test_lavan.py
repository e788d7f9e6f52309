"""`LaVAN-v0` and its agent."""

import base64

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import Image
from rollouts import LAVAN, make_env, make_vector_env, run_step
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import BudgetExhausted, InputError, Victim, attack

RECTANGLE = {"patch_size": (14, 10), "position": (27, 7)}


def make_lavan_env(**arguments):
    defaults = {"target": 1, "render_mode": "rgb_array"}
    if "mask" not in arguments:
        defaults |= RECTANGLE
    return make_env(LAVAN, **defaults | arguments)


@pytest.mark.filterwarnings("error")
def test_both_checkers_pass_in_the_network_domain():
    check_env(make_lavan_env(domain="network", target=None))
    check_sb3_env(make_lavan_env(domain="network", target=None))


@pytest.mark.parametrize(("target", "aims_at_red"), [(1, True), (None, True), (2, False)])
def test_the_gradient_is_that_of_target_minus_source(target, aims_at_red, backend):
    env = make_lavan_env(victim=Victim(RedRegionClassifier(), backend=backend), target=target)
    observation, _ = env.reset()
    expected = np.zeros((3, 14, 10))
    if aims_at_red:
        expected[0] = 20 * RedRegionClassifier().spot[27:41, 7:17].numpy()
    else:
        expected[:] = 1 / (3 * SIDE**2)
    assert np.allclose(observation["gradient"].reshape(3, 14, 10), expected, atol=1e-7)


def test_rewards_sum_to_the_change_in_log_probability_and_gradients_are_counted():
    model = CountingClassifier()
    env = make_lavan_env(victim=model)
    initial_count = model.image_count
    observation, _ = env.reset()
    images = [env.render()]
    total_reward = 0
    terminated = False
    while not terminated:
        action = np.sign(observation["gradient"]) / 7
        observation, reward, terminated, truncated, info = env.step(action)
        total_reward += reward
        assert terminated == (info["probability"] >= 0.9)
        assert not truncated
    images.append(env.render())
    assert env.oracle.gradient_calls == info["gradient_calls"] == model.image_count - initial_count
    assert env.oracle.queries == env.oracle.gradient_calls - 1
    first, last = model(torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255).log_softmax(1)
    assert total_reward == pytest.approx(float(last[1] - first[1]), abs=1e-5)  # In 8 bits.
    assert np.array_equal(env.oracle.best.image, env.render())
    assert info["area"] == 140 / SIDE**2


@pytest.mark.parametrize(("domain", "expected_maximum"), [("image", 1), ("network", 3)])
def test_only_the_image_domain_is_bounded_and_episodes_are_truncated(domain, expected_maximum):
    env = make_lavan_env(victim=RedRegionClassifier(500), domain=domain, max_steps=3)
    env.reset()
    steps = [run_step(env, env.action_space.high) for _ in range(3)]
    assert steps[-1].observation["patch"].max() == expected_maximum
    assert [step.truncated for step in steps] == [False, False, True]


def test_a_mask_in_any_format_covers_only_its_pixels(tmp_path):
    mask = np.hypot(*np.ogrid[-34:14, -12:36]) < 6
    Image.fromarray(mask).save(tmp_path / "mask.png")
    for value in (mask, torch.tensor(mask), mask.astype(int), mask.tolist(), tmp_path / "mask.png"):
        env = make_lavan_env(mask=value)
        env.reset()
        step = run_step(env, env.action_space.high)
        assert np.array_equal((env.render() != create_dark_image()).any(2), mask)
        assert step.info["area"] == mask.mean()
        assert np.count_nonzero(step.observation["gradient"]) == mask.sum()


def test_the_vector_env_matches_single_envs_in_lockstep(task_list):
    arguments = {
        "victim": RedRegionClassifier(),
        "tasks": task_list,
        "target": 1,
        "max_steps": 3,
        **RECTANGLE,
    }
    envs = make_vector_env(3, LAVAN, autoreset_mode="next_step", **arguments)
    single_envs = gym.make_vec(LAVAN, 3, "sync", **arguments)
    observation, _ = envs.reset(seed=1)
    expected_observation, _ = single_envs.reset(seed=1)
    np.testing.assert_equal(observation, expected_observation)
    for _ in range(9):
        actions = envs.action_space.sample()
        step = run_step(envs, actions)
        expected = run_step(single_envs, actions)
        for name in ("observation", "terminated", "truncated"):
            np.testing.assert_equal(getattr(step, name), getattr(expected, name))
        np.testing.assert_equal(step.info["index"], expected.info["index"])
        assert step.reward == pytest.approx(expected.reward, abs=1e-5)


def test_the_budget_is_checked_before_the_gradient_is_computed():
    env = make_lavan_env(budget=1, victim=RedRegionClassifier(50))
    env.reset()
    env.step(env.action_space.high)
    with pytest.raises(BudgetExhausted):
        env.step(env.action_space.high)
    assert env.oracle.gradient_calls == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"victim": lambda images: RedRegionClassifier()(images).detach()}, "no gradient"),
        (
            {"victim": lambda images: RedRegionClassifier()(torch.tensor(images.numpy()))},
            "no gradient",
        ),
        (
            {"victim": {"model": lambda images: images.mean((2, 3)), "numpy": True}, "label": 0},
            "no gradient",
        ),
        ({"patch_size": 49}, "patch_size must be"),
        ({"position": (40, 0)}, r"position must be .* to \(34, 38\)"),
        ({"mask": np.zeros((SIDE, SIDE), bool)}, "mask must be 48 x 48"),
        ({"patch_area": 0.1}, "only one of"),
        ({"confidence": 90}, "confidence must be"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        make_lavan_env(**arguments).reset()


@pytest.mark.parametrize("agent", [None, "lavan,rule=published,step=1"])
def test_the_agent_continues_to_the_confidence_and_its_record_reproduces_the_image(agent):
    def classify(images):
        return 3 * RedRegionClassifier(1)(images.roll((28, 6), (2, 3)))

    result = attack(create_dark_image(), classify, 1, preset="LaVAN_2%", agent=agent)
    assert result.success
    assert result.probability >= 0.9
    assert result.white_box
    assert result.first_success < result.queries == result.gradient_calls - 1
    (patch,) = result.patches
    top, left, height, width = patch["box"]
    fill = np.frombuffer(base64.b64decode(patch["pixels"]), np.uint8).reshape(3, height, width)
    expected = create_dark_image()
    expected[top : top + height, left : left + width] = fill.transpose(1, 2, 0)
    assert np.array_equal(result.image, expected)


def test_a_black_box_agent_is_rejected_with_the_suitable_one():
    with pytest.raises(InputError, match=r": lavan, lavan_search, adaptive$"):
        attack(create_dark_image(), RedRegionClassifier(), preset="LaVAN_2%", agent="ppo")


def test_an_untargeted_attack_ends_only_on_a_success():
    def classify(images):
        """Class 0 has a probability under 2% throughout, but leads until the patch is bright."""
        lead = 0.5 - 60 * images.mean((1, 2, 3))[:, None] + 60 * create_dark_image().mean() / 255
        return torch.cat([lead - 1, lead.new_full((len(images), 99), -1)], 1)

    result = attack(create_dark_image(), classify, preset="LaVAN_2%", agent="lavan,step=0.05")
    assert result.success
    assert result.queries == result.first_success > 1

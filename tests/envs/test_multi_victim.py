"""`victim=[a, b]`: each reset draws a victim, whose episode is that of its own env."""

import copy

import numpy as np
import pytest
import torch
from device.fixtures import accelerator as accelerator
from gymnasium.utils.env_checker import check_env, data_equivalence
from rollouts import (
    LAVAN,
    MONOCHROME,
    TEXTURE,
    make_env,
    make_vector_env,
    run_episode,
    run_random_step,
    run_step,
)
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from tiny import SIDE, RedRegionClassifier, create_dark_image

from patch_env import BudgetExhausted, InputError, SB3VecEnv, Victim

PIXEL = "patch_env:PixelPatch-v0"
TASKS = [(create_dark_image(seed), 0) for seed in range(4)]
RED_IMAGE = create_dark_image() + np.array([30, 0, 0], np.uint8)
"""`RedRegionClassifier` predicts class 1 for it at a confidence of 2, and class 0 at 6."""


class DoubleSizeClassifier(RedRegionClassifier):
    def forward(self, images):
        return super().forward(torch.nn.functional.avg_pool2d(images, 2))


def create_victims(second_side=SIDE):
    second_type = RedRegionClassifier if second_side == SIDE else DoubleSizeClassifier
    return [Victim(RedRegionClassifier(2), size=SIDE), Victim(second_type(6), size=second_side)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [
        (MONOCHROME, {"step": "coordinate"}),
        (MONOCHROME, {"episode": "attack", "observation": "dict"}),
        (PIXEL, {"patch_size": 2}),
        ("patch_env:RegionPatch-v0", {}),
        (LAVAN, {"patch_size": 4}),
    ],
)
def test_both_checkers_pass_on_victims_of_two_sizes(env_id, arguments):
    victims = create_victims(2 * SIDE)
    env = make_env(env_id, victim=victims, tasks=TASKS, render_mode="rgb_array", **arguments)
    check_env(env)
    check_sb3_env(env)


@pytest.mark.parametrize("autoreset_mode", ["same_step", "next_step"])
@pytest.mark.parametrize(
    "form", [{"episode": "attack", "max_queries": 3}, {"stop_at_success": True}]
)
def test_a_pinned_victims_rows_equal_those_of_its_own_env(form, autoreset_mode, textures):
    victims = [Victim(RedRegionClassifier(confidence)) for confidence in (1, 6)]
    arguments = form | {"tasks": TASKS, "dictionary": textures, "patches": 2}
    arguments |= {"observation": "dict", "autoreset_mode": autoreset_mode}
    victim_indices = np.array([1, 0, 0, 1, 0])
    envs = make_vector_env(5, TEXTURE, victim=victims, **arguments)
    own_envs = [make_vector_env(5, TEXTURE, victim=victim, **arguments) for victim in victims]
    envs.reset(seed=3, options={"victim_index": victim_indices})
    envs.action_space.seed(0)
    for own_env in own_envs:
        own_env.reset(seed=3)

    def select_rows(step, rows):
        info = {key: step.info[key] for key in ("index", "scored", "margin", "success")}
        values = step.observation | info | {"reward": step.reward, "ended": step.terminated}
        return {key: array[rows] for key, array in values.items()}

    for _ in range(10):
        actions = envs.action_space.sample()
        step = run_step(envs, actions)
        assert step.info["victim_index"].tolist() == victim_indices.tolist()
        for victim_index, own_env in enumerate(own_envs):
            rows = victim_indices == victim_index
            expected = select_rows(run_step(own_env, actions), rows)
            assert data_equivalence(select_rows(step, rows), expected)


def test_an_action_covers_the_same_part_of_a_larger_victims_image():
    arguments = {"color": "rgb", "patches": 1, "render_mode": "rgb_array"}
    env = make_env(victim=create_victims(2 * SIDE), **arguments)
    assert env.action_space.nvec.tolist() == [SIDE] * 4 + [256] * 3
    env.reset(options={"victim_index": 1})
    action = [24, 0, 47, 23, 255, 0, 0]
    step = run_step(env, action)
    assert step.info["success"]
    assert step.info["area"] == (SIDE - 1) ** 2 / (2 * SIDE) ** 2
    assert np.ravel(env.oracle.best.action).tolist() == action
    assert env.render().shape == (SIDE, SIDE, 3)
    assert env.render()[36, 12].tolist() == [255, 0, 0]


def test_resets_draw_victims_uniformly_and_only_their_correct_tasks():
    tasks = [(create_dark_image(), 0), *[(RED_IMAGE, 0)] * 3]
    envs = make_vector_env(400, victim=create_victims(), tasks=tasks)
    _, info = envs.reset(seed=0)
    is_first_victim = info["victim_index"] == 0
    assert is_first_victim.mean() == pytest.approx(0.5, abs=0.07)
    assert set(info["index"][is_first_victim]) == {0}
    assert set(info["index"][~is_first_victim]) == {0, 1, 2, 3}
    assert envs.oracle.victims[0].skipped == dict.fromkeys((1, 2, 3), "already_wrong")
    assert envs.oracle.victims[1].skipped == {}


@pytest.mark.parametrize(("label", "expected"), [(0, {1}), (1, {0}), (2, {0, 1}), (None, {0, 1})])
def test_a_fixed_task_goes_to_the_victims_that_classify_it_correctly_if_any(label, expected):
    victims = create_victims()
    _, info = make_vector_env(16, victim=victims, image=RED_IMAGE, label=label).reset(seed=0)
    assert set(info["victim_index"]) == expected
    envs = make_vector_env(16, victim=victims, tasks=[TASKS[0], (RED_IMAGE, label)])
    _, info = envs.reset(seed=0, options={"index": 1})
    assert set(info["victim_index"]) == expected


def test_each_victim_spends_its_own_budget_for_each_task():
    envs = make_vector_env(2, victim=create_victims(), tasks=TASKS, budget=3, step="all")
    envs.reset(seed=0)
    for _ in range(len(TASKS) * 3):
        run_random_step(envs)
    with pytest.raises(BudgetExhausted):
        run_random_step(envs)
    assert envs.oracle.queries == 2 * len(TASKS) * 3
    assert envs.oracle.ledger(2, victim_index=1).queries == 3
    with pytest.raises(InputError, match="pass victim_index"):
        envs.oracle.ledger(2)


@pytest.mark.parametrize("error", [InputError, BudgetExhausted])
def test_a_step_that_one_victim_rejects_charges_no_other(error):
    envs = make_vector_env(3, victim=create_victims(), budget=1, patches=1)
    envs.reset(options={"victim_index": [0, 1, 1]})
    actions = np.zeros((3, 4), int)
    actions[2] = SIDE * (error is InputError)
    with pytest.raises(error):
        envs.step(actions)
    assert envs.oracle.queries == 0


def test_sb3_infos_name_the_victim_that_scored_the_step():
    envs = SB3VecEnv(make_vector_env(8, victim=create_victims(), patches=1))
    envs.seed(0)
    envs.reset()
    for _ in range(3):
        expected = [info["victim_index"] for info in envs.reset_infos]
        *_, infos = envs.step(np.zeros((8, 4), int))
        assert [info["victim_index"] for info in infos] == expected
        assert [int(info["margin"] < -4) for info in infos] == expected
    assert set(expected) == {0, 1}


def test_a_tensor_env_equals_the_numpy_env(accelerator):
    def run_first_step(array_type, device):
        victims = [RedRegionClassifier(confidence) for confidence in (2, 6)]
        arguments = {"array_type": array_type, "device": device, "observation": "image"}
        envs = make_vector_env(6, victim=victims, tasks=TASKS, patches=1, **arguments)
        envs.reset(seed=0)
        return run_step(envs, np.full((6, 4), 5))

    expected = run_first_step("numpy", "cpu")
    step = run_first_step("torch", accelerator)
    assert step.info["victim_index"].device.type == torch.device(accelerator).type
    assert step.info["victim_index"].tolist() == expected.info["victim_index"].tolist()
    assert step.reward.tolist() == pytest.approx(expected.reward, abs=1e-4)
    assert np.array_equal(step.observation.cpu(), expected.observation)


def test_a_commit_reaches_every_victim_of_a_copy_and_not_the_original():
    original = make_env(victim=create_victims(2 * SIDE), color="rgb", patches=1)
    env = copy.deepcopy(original)
    env.commit([24, 0, 47, 23, 255, 0, 0])
    for victim_index in (0, 1):
        for tested_env, expected in ((env, True), (original, False)):
            tested_env.reset(options={"victim_index": victim_index})
            assert run_episode(tested_env, [[0] * 7]).info["success"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"victim": []}, "a list of at least one"),
        ({"victim": [create_victims()]}, "victim must be one model; got a list of 2"),
        (
            {"victim": [RedRegionClassifier(), Victim(RedRegionClassifier(), classes=list("abc"))]},
            r"same classes: victim\[0\].* 3 unnamed.* 3 named",
        ),
        ({"victim": create_victims(2 * SIDE), "env_id": LAVAN}, "patch's size in pixels"),
        ({"victim": create_victims(), "tasks": [(RED_IMAGE, 1)]}, r"victim\[1\]: tasks has none"),
    ],
)
def test_incompatible_victims_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        make_vector_env(16, **arguments).reset(seed=0)


@pytest.mark.parametrize(
    ("options", "message"), [({"victim_index": 2}, "victim_index must"), ({"victim": 0}, "only")]
)
def test_an_invalid_reset_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        make_env(victim=create_victims()).reset(options=options)

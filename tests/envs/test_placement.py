"""Episodes that place patches and then make one query."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from PIL import Image
from rollouts import TEXTURE, make_env, make_vector_env, run_episode, run_step
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import BudgetExhausted, InputError, Victim

CONFIGS = [
    {"step": step, "action": action, "observation": observation, "stop_at_success": stops}
    for step, action, observation, stops in itertools.product(
        ("patch", "coordinate", "all"),
        ("discrete", "continuous"),
        ("vector", "image", "dict"),
        (False, True),
    )
    if not (stops and step == "all")
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, config.values())))
def test_both_checkers_pass_without_a_warning(kind, config):
    env_id, arguments = kind
    env = make_env(env_id, **arguments, **config, render_mode="rgb_array")
    check_env(env)
    check_sb3_env(env)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("config", CONFIGS[::3] + CONFIGS[5::6])
def test_the_vector_env_matches_single_envs_in_lockstep(kind, task_list, config, mode):
    env_id, arguments = kind
    arguments = arguments | config | {"image": None, "tasks": task_list}
    envs = gym.make_vec(env_id, 3, autoreset_mode=mode, **arguments)
    single_envs = gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode}, **arguments)
    observation, _ = envs.reset(seed=5)
    expected_observation, _ = single_envs.reset(seed=5)
    assert data_equivalence(observation, expected_observation)
    envs.action_space.seed(1)
    for _ in range(25):
        actions = envs.action_space.sample()
        step = run_step(envs, actions)
        expected = run_step(single_envs, actions)
        assert data_equivalence(step._replace(info={}), expected._replace(info={}))
        assert np.array_equal(step.info["index"], expected.info["index"])
        for row in np.flatnonzero(expected.info.get("_final_obs", [])):
            assert data_equivalence(step.info["final_obs"][row], expected.info["final_obs"][row])
            for name in ("area", "index", "is_success"):
                assert step.info["final_info"][name][row] == expected.info["final_info"][name][row]
    assert envs.oracle.queries == sum(env.unwrapped.oracle.queries for env in single_envs.envs) > 0


@pytest.mark.parametrize("step", ["patch", "coordinate"])
@pytest.mark.parametrize("action", ["discrete", "continuous"])
def test_every_action_form_gives_the_same_reward_for_the_same_choices(kind, step, action):
    env_id, arguments = kind
    reference_env = make_env(env_id, **arguments, step="all")
    reference_env.action_space.seed(0)
    sizes = reference_env.action_space.nvec
    env = make_env(env_id, **arguments, step=step, action=action)
    for _ in range(5):
        choices = reference_env.action_space.sample()
        expected = run_episode(reference_env, [choices]).reward
        values = choices if action == "discrete" else np.float32((choices + 0.5) / sizes * 2 - 1)
        assert run_episode(env, values.reshape(-1, *env.action_space.shape)).reward == expected
    assert env.oracle.queries == 5


def test_the_reward_is_equation_six(backend):
    victim = Victim(RedRegionClassifier(), backend=backend)
    env = make_env(
        victim=victim, color="rgb", patches=2, sigma=20, target=1, render_mode="rgb_array"
    )
    step = run_episode(env, [[39, 19, 30, 10, 255, 0, 0], [35, 15, 44, 24, 9, 8, 7]])
    expected = create_dark_image()
    expected[30:40, 10:20] = (255, 0, 0)
    expected[35:45, 15:25] = (9, 8, 7)
    assert np.array_equal(env.render(), expected)
    logits = RedRegionClassifier()(torch.tensor(expected).permute(2, 0, 1)[None] / 255)
    assert step.terminated
    assert step.info["area"] == 175 / SIDE**2
    assert step.reward == pytest.approx(logits.log_softmax(1)[0, 1].item() - 175 / 400, abs=1e-5)


def test_the_untargeted_reward_does_not_saturate_for_a_very_confident_victim():
    env = make_env(victim=RedRegionClassifier(200), patches=1, sigma=1e9)
    far, near = (run_episode(env, [box]).reward for box in ([0, 47, 0, 47], [30, 8, 38, 16]))
    assert -200 < far < near < -190


@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("lead", [-1e-4, 1e-4])
def test_success_depends_on_the_top_class_however_small_its_lead(lead, target):
    def classify(images):
        return torch.tensor([5, 5 + lead, -3]).repeat(len(images), 1)

    env = make_env(victim=Victim(classify, output="logits"), label=0, target=target, patches=1)
    assert run_episode(env, [[0, 0, 1, 1]]).info["success"] == (lead > 0)


def test_a_step_is_one_victim_call_and_every_candidate_is_counted():
    model = CountingClassifier()
    envs = make_vector_env(50, victim=model, step="all")
    envs.reset()
    initial_images = model.image_count
    initial_calls = model.call_count
    for _ in range(3):
        envs.step(np.zeros((50, 12), int))
    assert model.image_count - initial_images == envs.oracle.queries == 150
    assert model.call_count - initial_calls == 3


def test_forward_passes_include_the_one_that_fills_the_activation_cache(backend):
    envs = make_vector_env(4, victim=Victim(RedRegionClassifier(), backend=backend), patches=1)
    envs.reset()
    envs.step([[corner, corner, 9, 9] for corner in range(4)])
    assert envs.oracle.forward_passes == (5 if backend == "incremental" else 4)


def test_the_budget_survives_a_reset_and_its_error_has_the_best_result():
    model = CountingClassifier()
    envs = make_vector_env(4, victim=model, step="all", budget=10)
    envs.reset(seed=0)
    rewards = [run_step(envs, np.full((4, 12), value)).reward for value in (3, 20)]
    envs.reset(seed=1)
    initial_images = model.image_count
    with pytest.raises(BudgetExhausted) as raised:
        envs.step(np.zeros((4, 12), int))
    assert model.image_count == initial_images
    assert envs.oracle.queries == 8
    assert raised.value.best.reward == np.max(rewards)


@pytest.mark.parametrize("env_count", [1, 5])
def test_best_is_the_smallest_success_and_not_the_highest_reward(env_count):
    boxes = ([0, 0, 1, 1], [20, 0, 47, 30], [28, 6, 40, 18], [0, 0, 47, 47], [33, 11, 35, 13])
    envs = make_vector_env(env_count, color="rgb", patches=1)
    envs.reset()
    batches = np.reshape([[*box, 255, 0, 0] for box in boxes], (-1, env_count, 7))
    steps = [run_step(envs, actions) for actions in batches]
    successes = np.ravel([step.info["success"] for step in steps])
    assert successes.tolist() == [False, True, True, True, False]
    assert envs.oracle.best.action.tolist()[:4] == boxes[2]
    assert envs.oracle.best.query == 3
    assert envs.oracle.best.reward < np.ravel([step.reward for step in steps])[1]
    assert envs.oracle.ledger().first_success == 2


def test_a_commit_equals_placing_the_patch_in_the_same_episode(kind):
    env_id, arguments = kind
    reference_env = make_env(env_id, **arguments | {"patches": 2})
    reference_env.action_space.seed(3)
    first, second = (reference_env.action_space.sample() for _ in range(2))
    expected = run_episode(reference_env, [first, second])
    envs = gym.make_vec(env_id, 2, **arguments | {"patches": 1})
    envs.reset()
    envs.commit(first)
    step = run_step(envs, np.stack([second, second]))
    assert step.reward == pytest.approx([expected.reward] * 2)
    assert step.info["area"][0] == expected.info["area"]
    assert np.array_equal(envs.oracle.best.image, reference_env.oracle.best.image)


def test_stop_at_success_ranks_earlier_successes_first_and_failures_last():
    env = make_env(color="rgb", stop_at_success=True)
    miss = [0, 40, 1, 41, 0, 0, 0]
    hit = [20, 0, 47, 30, 255, 0, 0]
    episodes = ([hit], [miss, hit], [miss, miss, hit], [miss] * 3)
    last_steps = [run_episode(env, actions) for actions in episodes]
    rewards = [step.reward for step in last_steps]
    assert rewards == sorted(set(rewards), reverse=True)
    assert all(step.terminated for step in last_steps)
    assert env.oracle.queries == 9
    assert 0 < run_episode(env, [miss]).observation[-1] < last_steps[0].observation[-1]


def test_coordinates_beyond_their_range_wrap_around_and_are_masked():
    env = make_env(color="rgb", patches=1, step="coordinate")
    env.reset()
    assert env.action_masks().sum() == SIDE
    run_episode(env, [SIDE + 2, 3, 2 * SIDE + 4, 5, 250, 0, 0])
    assert env.oracle.best.action.tolist() == [2, 3, 4, 5, 250, 0, 0]


@pytest.mark.parametrize("label", range(3))
def test_untargeted_textures_never_come_from_the_label(textures, label):
    env = make_env(TEXTURE, dictionary=textures, label=label)
    goal = env.oracle.ledger().goal
    actions = ([0, 0, texture, 0, 0] for texture in range(env.action_space.nvec[2]))
    classes = {env.episodes.space.describe(action, goal)["texture_class"] for action in actions}
    assert classes == {0, 1, 2} - {label}


def test_each_row_of_a_batch_gets_its_own_targets_textures_up_to_the_last_pixel(textures):
    tasks = [(create_dark_image(), 0, target) for target in (2, 1)]
    arguments = {"tasks": tasks, "targeted": True, "render_mode": "rgb_array"}
    envs = make_vector_env(2, TEXTURE, dictionary=textures, **arguments)
    envs.reset(options={"index": [0, 1]})
    envs.step([envs.single_action_space.nvec - 1] * 2)
    for image, target in zip(envs.render(), (2, 1), strict=True):
        expected = np.array(Image.open(textures / f"{target}/3.png"))
        assert np.array_equal(image[-9:, -9:], expected[-9:, -9:])


def test_a_region_shows_the_part_of_its_image_that_lies_under_it(tmp_path, backend):
    fill = create_dark_image(5) * 20
    Image.fromarray(fill).save(tmp_path / "fill.png")
    victim = Victim(RedRegionClassifier(), backend=backend)
    envs = make_vector_env(2, "patch_env:RegionPatch-v0", victim=victim, images=tmp_path)
    envs.reset()
    step = run_step(envs, [[40, 3, 30, 19, 0], [0, 0, 1, 1, 0]])
    expected = create_dark_image()
    expected[30:41, 3:20] = fill[30:41, 3:20]
    (logits,) = RedRegionClassifier()(torch.tensor(expected).permute(2, 0, 1)[None] / 255)
    assert step.info["margin"][0] == pytest.approx((logits[1] - logits[0]).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": 3}, "target must be .* from 0 to 2"),
        ({"label": -1}, "label must be .* from 0 to 2"),
        ({"target": 0}, "target must differ from the label"),
        ({"patch_area": 1.5}, "patch_area must be a fraction of the image"),
        ({"patch_area": 0.5}, "must fit in the textures"),
        ({"image": np.float32(create_dark_image()) / 5 - 2}, "already normalised"),
        ({"victim": lambda images: images.mean((2, 3)) * torch.nan}, "NaN"),
        ({"victim": lambda images: images.mean((1, 2, 3))}, "victim must return"),
        ({"victim": "resnet5"}, "victim must be one of"),
        ({"texture_class": 0}, "texture_class must differ from the label"),
        ({"step": "pixel"}, "step must be .*'coordinate'.*got 'pixel'"),
        ({"patches": 0}, "patches must be .* from 1 to 256"),
        ({"budget": 0}, "budget must be .* at least 1"),
        ({"device": "cuda:77"}, "not present"),
        ({"tasks": "tasks.csv", "image": create_dark_image()}, "either tasks, or image"),
    ],
)
def test_invalid_arguments_are_named(textures, arguments, message):
    with pytest.raises(InputError, match=message):
        make_env(TEXTURE, dictionary=textures, **arguments)


@pytest.mark.parametrize("action", [[0, 0, 0, SIDE], [-1, 0, 0, 0], [0, 0, 0], [0.5, 0, 0, 0], "a"])
def test_an_action_outside_the_space_raises_and_costs_nothing(action):
    env = make_env(patches=1)
    env.reset()
    with pytest.raises(InputError, match=r"action must be .*MultiDiscrete"):
        env.step(action)
    assert env.oracle.queries == 0
    assert run_step(env, [0, 0, 0, 0]).terminated


@pytest.mark.parametrize("feedback", ["scores", "top5", "label"])
def test_nan_scores_during_an_episode_raise(feedback):
    def classify(images):
        return 10 * (0.3 - images.amax((2, 3))).sqrt()

    env = make_env(victim=classify, patches=1, feedback=feedback)
    with pytest.raises(InputError, match="NaN"):
        run_episode(env, [[0, 0, 5, 5]])

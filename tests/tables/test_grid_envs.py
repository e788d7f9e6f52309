"""`GridPatch-v0` and `TabularPatch-v0`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st
from margin_tables import create_margins, write_margins
from rollouts import make_env, make_vector_env, run_step
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, SB3VecEnv, Victim
from patch_env.benchmarks.tables.building import build_table
from patch_env.episodes.grid_history import GridHistory
from patch_env.inputs.tasks import read_tasks

GRID = "patch_env:GridPatch-v0"
TABULAR = "patch_env:TabularPatch-v0"
ACTIONS = np.random.default_rng(0).integers(10, size=(32, 3))


def run_pinned_episode(env, index, actions=ACTIONS):
    """Return the reset's observation and info, and the steps."""
    return env.reset(seed=0, options={"index": index}), [run_step(env, a) for a in actions]


@pytest.mark.parametrize("size", [(48, 48), (60, 130)])
def test_an_action_paints_the_documented_texture_at_the_documented_position(size):
    image = np.zeros((*size, 3), np.uint8)
    arguments = {"victim": lambda images: images.mean((2, 3)) - 5, "image": image}
    arguments["render_mode"] = "rgb_array"
    grid_env = make_env(GRID, **arguments)
    texture_env = make_env("patch_env:TexturePatch-v0", patch_area=0.01, **arguments)
    side = int((size[0] * size[1] / 100) ** 0.5)
    _, _, _, crop_rows, crop_columns = texture_env.action_space.nvec
    grid_env.reset()
    for row, column, texture in [*ACTIONS[:5], (9, 9, 9), (0, 0, 0)]:
        top = round(np.linspace(0, size[0] - side, 10)[row])
        left = round(np.linspace(0, size[1] - side, 10)[column])
        texture_env.reset()
        expected = run_step(
            texture_env, [top, left, 2 * texture, crop_rows // 2, crop_columns // 2]
        )
        actual = run_step(grid_env, [row, column, texture])
        assert actual.info["margin"] == expected.info["margin"]
        assert np.array_equal(grid_env.render(), texture_env.render())


def test_a_built_table_gives_the_live_envs_observations_and_rewards(tmp_path):
    victim = Victim(RedRegionClassifier(1))
    tasks = [(create_dark_image(seed), 0) for seed in range(2)]
    build_table(victim, read_tasks(tasks), tmp_path)
    actions = np.vstack([[(7, 2, texture) for texture in range(10)], ACTIONS[10:]])
    _, live_steps = run_pinned_episode(make_env(GRID, victim=victim, tasks=tasks), 1, actions)
    _, table_steps = run_pinned_episode(gym.make(TABULAR, table=tmp_path), 1, actions)
    assert any(step.info["success"] for step in live_steps[:10])
    assert [step.terminated for step in live_steps] == [False] * 31 + [True]
    assert "regret" not in live_steps[-1].info
    for live, tabular in zip(live_steps, table_steps, strict=True):
        assert tabular.observation == pytest.approx(live.observation, abs=1e-5)
        assert tabular.reward == pytest.approx(live.reward, abs=1e-5)
        assert tabular.info["success"] == live.info["success"]
        assert tabular.terminated == live.terminated


def test_the_last_step_reports_the_mean_regret_that_the_return_implies(tmp_path):
    margins = create_margins(3)
    env = gym.make(TABULAR, table=write_margins(tmp_path, margins))
    _, steps = run_pinned_episode(env, 2)
    task = margins[2]
    best_margins = np.maximum.accumulate(task[tuple(ACTIONS.T)])
    expected_regret = np.mean((task.max() - best_margins) / np.ptp(task))
    assert steps[-1].info["regret"] == pytest.approx(expected_regret, abs=1e-6)
    assert sum(step.reward for step in steps) == pytest.approx(best_margins.mean(), abs=1e-6)
    assert env.unwrapped.oracle.queries == 32


def test_a_task_with_equal_margins_has_no_regret(tmp_path):
    env = gym.make(TABULAR, table=write_margins(tmp_path, 0 * create_margins(1) - 1))
    _, steps = run_pinned_episode(env, 0)
    assert steps[-1].info["regret"] == 0


def test_nothing_before_the_last_step_depends_on_an_entry_that_was_not_queried(tmp_path):
    margins = create_margins(2)
    other_margins = 7 * create_margins(2, seed=1) + 20
    other_margins[1][tuple(ACTIONS.T)] = margins[1][tuple(ACTIONS.T)]
    envs = [
        gym.make(TABULAR, table=write_margins(tmp_path / name, values), render_mode="rgb_array")
        for name, values in (("a", margins), ("b", other_margins))
    ]
    (reset, steps), (other_reset, other_steps) = (run_pinned_episode(env, 1) for env in envs)
    assert data_equivalence(reset, other_reset, exact=True)
    assert steps[-1].info.pop("regret") != other_steps[-1].info.pop("regret")
    assert data_equivalence(tuple(steps), tuple(other_steps), exact=True)
    assert np.array_equal(*(env.render() for env in envs))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 999), st.floats(-1e6, 1e6)), min_size=1, max_size=9))
def test_the_return_is_the_mean_best_margin_and_the_observation_is_bounded(queries):
    history = GridHistory(1, len(queries))
    rewards = [
        history.record_queries(np.array([0]), np.array([cell]), np.array([margin]))
        for cell, margin in queries
    ]
    best_margins = np.maximum.accumulate([margin for _, margin in queries])
    assert np.sum(rewards) == pytest.approx(best_margins.mean(), abs=1e-6)
    assert np.abs(history.observations).max() <= 1
    best_cell, _ = queries[best_margins.argmax()]
    one_hot = history.observations[0, history.fields.best_action].reshape(3, 10)
    assert one_hot.argmax(1) @ (100, 10, 1) == best_cell


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("action", ["discrete", "continuous"])
def test_the_tabular_env_passes_both_checkers(action):
    env = gym.make(TABULAR, split="validation", action=action, render_mode="rgb_array").unwrapped
    check_env(env)
    check_sb3_env(env)


def test_every_vector_interface_gives_the_single_envs_regret():
    arguments = {"split": "validation", "max_queries": 3}
    indices = [5, 150]
    expected = []
    for index in indices:
        _, steps = run_pinned_episode(gym.make(TABULAR, **arguments), index, ACTIONS[:3])
        expected.append(steps[-1].info["regret"])
    batches = ACTIONS[:3, None].repeat(2, 1)
    for array_type, convert in (("numpy", np.asarray), ("torch", torch.as_tensor)):
        envs = gym.make_vec(TABULAR, 2, array_type=array_type, **arguments)
        _, info = envs.reset(options={"index": indices})
        assert info["victim_index"].tolist() == [0, 1]
        last_step = [run_step(envs, convert(actions)) for actions in batches][-1]
        assert last_step.info["final_info"]["regret"].tolist() == pytest.approx(expected)
        assert type(last_step.observation) is type(convert(batches))
    sb3_envs = SB3VecEnv(gym.make_vec(TABULAR, 2, **arguments))
    sb3_envs.set_options([{"index": index} for index in indices])
    sb3_envs.reset()
    *_, infos = [sb3_envs.step(actions) for actions in batches][-1]
    assert [info["regret"] for info in infos] == expected


def test_victims_of_two_image_sizes_run_in_one_vector_env():
    victims = [Victim(lambda images: images.mean((2, 3)) - 5, size=size) for size in (32, 64)]
    envs = make_vector_env(8, GRID, victim=victims)
    _, info = envs.reset(seed=0)
    assert set(info["victim_index"]) == {0, 1}
    assert run_step(envs, ACTIONS[:8]).info["scored"].all()


@pytest.mark.parametrize(
    ("env_id", "arguments", "message"),
    [
        (GRID, {"target": 1}, "untargeted"),
        (GRID, {"max_queries": 1001}, "max_queries must be an integer from 1 to 1,000"),
        (TABULAR, {"split": "val"}, "split must be 'train', 'validation' or 'test'"),
        (TABULAR, {"split": "test", "table": "x"}, "either split or table"),
        (TABULAR, {"victim": "resnet50"}, "victim must be one of .*resnet18"),
        (TABULAR, {"table": "missing"}, "not a directory"),
    ],
)
def test_an_invalid_argument_is_named(env_id, arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make(env_id, **arguments)

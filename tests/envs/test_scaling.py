"""Large inputs are handled in batches, or rejected at once."""

import sys

import numpy as np
import pytest
import torch
from rollouts import LAVAN, MONOCHROME, TEXTURE, make_vector_env, run_random_step, run_step
from tiny import SIDE, RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack, canvases
from patch_env.spaces import image_banks


def count_executed_lines(function):
    line_count = 0

    def trace(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace if "patch_env" in frame.f_globals.get("__name__", "") else None

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return line_count


@pytest.mark.parametrize("env_id", [MONOCHROME, TEXTURE])
@pytest.mark.parametrize("budget", [None, 10**6])
def test_the_python_work_of_a_step_does_not_grow_with_the_batch(env_id, budget, textures):
    victim = Victim(lambda images: torch.tensor([5.0, 0, 0]).repeat(len(images), 1))
    arguments = {"victim": victim, "episode": "attack", "max_queries": 2, "budget": budget}
    arguments["tasks"] = [(create_dark_image(seed)[:16, :16], 0) for seed in range(20)]
    if env_id == TEXTURE:
        arguments["dictionary"] = textures

    def measure(env_count):
        envs = make_vector_env(env_count, env_id, **arguments)
        envs.reset(seed=0)
        for _ in range(4):
            run_random_step(envs)
        return count_executed_lines(lambda: [run_random_step(envs) for _ in range(2)])

    assert measure(1024) < 1.2 * measure(128)


def test_evicted_images_and_textures_are_loaded_again(textures, monkeypatch):
    def run_rollout():
        tasks = [(create_dark_image(seed), 0, 1 + seed % 2) for seed in range(12)]
        envs = make_vector_env(2, TEXTURE, tasks=tasks, targeted=True, dictionary=textures)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for index in range(12):
            envs.commit([30, 8, 3, 0, 0], index)
        return [run_random_step(envs).reward for _ in range(20)]

    expected = run_rollout()
    monkeypatch.setattr(canvases, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(image_banks, "MAX_CACHED_BYTES", 0)
    assert np.array_equal(run_rollout(), expected)


def test_a_task_takes_any_number_of_commits():
    envs = make_vector_env(1, patches=1)
    envs.reset()
    for pixel in range(1500):
        envs.commit(divmod(pixel, SIDE) * 2)
    assert run_step(envs, [[47, 47, 47, 47]]).info["area"][0] == 1501 / SIDE**2
    assert (envs.oracle.best.image != create_dark_image()).any(2).sum() == 1501


@pytest.mark.parametrize("agent", ["random", "cmaes", "reinforce", "ppo"])
def test_a_huge_batch_is_rejected(agent):
    with pytest.raises(InputError, match=r"batch must be .* to 10,000"):
        attack(
            create_dark_image(),
            RedRegionClassifier(),
            preset="MPA_RGB",
            agent=f"{agent},batch={10**12}",
        )


def test_a_huge_size_is_rejected():
    with pytest.raises(InputError, match=r"size must be .* to 4,096"):
        Victim(RedRegionClassifier(), size=10**6)


def test_too_many_action_numbers_are_rejected():
    with pytest.raises(InputError, match="num_envs must be"):
        make_vector_env(100_000, "patch_env:PixelPatch-v0", patch_size=48, patches=200)


def test_a_huge_budget_allocates_nothing():
    result = attack(
        create_dark_image(),
        RedRegionClassifier(1),
        preset="Pixel_20",
        agent="patch_rs",
        budget=10**12,
    )
    assert result.success


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated")]
)
def test_lavans_batch_halves_when_its_backward_pass_runs_out_of_memory(error):
    def raise_on_large_batch(gradient):
        if len(gradient) > 2:
            raise error

    def classify(images):
        if images.requires_grad:
            images.register_hook(raise_on_large_batch)
        return RedRegionClassifier()(images)

    envs = make_vector_env(8, LAVAN, victim=classify)
    observation, _ = envs.reset()
    assert observation["gradient"].any(1).all()
    assert envs.oracle.gradient_calls == 8

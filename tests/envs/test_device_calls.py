"""What a vector env's step costs on an accelerator: its calls, its uploads and its waits."""

import gc

import numpy as np
import pytest
import torch
from device.fixtures import accelerator as accelerator
from device.recorder import DeviceRecorder
from rollouts import LAVAN, MONOCHROME, TEXTURE, make_vector_env

from patch_env import InputError, Victim
from patch_env.device_pool import _pools, gather_canvases
from patch_env.objective import FEEDBACKS, UNTARGETED, Goal, compute_responses
from patch_env.patches import Canvas

SIDE = 40
IMAGE_BYTES = 3 * SIDE**2
CLASS_COUNT = 1000
ENVS = {
    "texture": (TEXTURE, {"patch_area": 0.25}),
    "attack": (TEXTURE, {"episode": "attack", "max_queries": 2, "feedback": "top5"}),
    "dict": (TEXTURE, {"observation": "dict"}),
    "monochrome": (MONOCHROME, {"color": "rgb", "step": "all"}),
    "pixel": ("patch_env:PixelPatch-v0", {"patch_size": 2}),
    "region": ("patch_env:RegionPatch-v0", {"targeted": False}),
}
BLACK_BOX_ENVS = list(ENVS)
ENVS["lavan"] = (LAVAN, {})
ARRAY_TYPES = ["numpy", "torch"]


def classify(images):
    """Return 1,000 logits that depend on the image. Class 0 always has the largest."""
    return images.flatten(1)[:, ::4][:, :CLASS_COUNT].cumsum(1) / -99 + 9


def create_envs(name, array_type, device, env_count, image_count, draws_all=True):
    """Return reset envs on images that each have their own target."""
    env_id, arguments = ENVS[name]
    images = np.random.default_rng(0).integers(1, 256, (image_count, SIDE, SIDE, 3), np.uint8)
    tasks = [(image, 0, 1 + index) for index, image in enumerate(images)]
    victim = Victim(classify, output="logits", device=device)
    arguments = {"victim": victim, "tasks": tasks, "targeted": True, **arguments}
    envs = make_vector_env(env_count, env_id, array_type=array_type, **arguments)
    envs.action_space.seed(0)
    _, info = envs.reset(seed=0)
    drawn_indices = set(info["index"].tolist())
    while draws_all and len(drawn_indices) < image_count:
        _, info = envs.reset()
        drawn_indices.update(info["index"].tolist())
    return envs


def record_step(envs, device="cpu"):
    actions = torch.as_tensor(envs.action_space.sample(), device=device)
    with DeviceRecorder() as recorder:
        envs.step(actions)
    return recorder


@pytest.mark.parametrize("array_type", ARRAY_TYPES)
@pytest.mark.parametrize("name", BLACK_BOX_ENVS)
def test_a_steps_calls_do_not_grow_with_envs_images_and_targets(accelerator, name, array_type):
    def record_steps(env_count, image_count):
        envs = create_envs(name, array_type, accelerator, env_count, image_count)
        return [record_step(envs) for _ in range(4)]

    few = record_steps(3, 2)
    many = record_steps(130, 24)
    assert max(step.call_count for step in many) <= max(step.call_count for step in few)
    assert max(step.max_operand_count for step in many) < 12
    assert [len(step.downloads) for step in many] == [1] * 4
    assert max(step.downloads[0] for step in many) < 130 * CLASS_COUNT / 50


@pytest.mark.parametrize("array_type", ARRAY_TYPES)
@pytest.mark.parametrize("name", ["texture", "region"])
def test_images_and_textures_are_uploaded_once(accelerator, name, array_type):
    envs = create_envs(name, array_type, accelerator, env_count=64, image_count=8)
    patch_bytes = IMAGE_BYTES // 4
    assert record_step(envs).uploaded_bytes > 8 * patch_bytes
    assert record_step(envs).uploaded_bytes < 64 * patch_bytes / 3


def test_new_images_and_targets_cost_fixed_calls_and_one_more_wait(accelerator):
    few = record_step(create_envs("texture", "torch", accelerator, 3, 100, draws_all=False))
    many = record_step(create_envs("texture", "torch", accelerator, 24, 100, draws_all=False))
    assert many.call_count <= few.call_count
    assert many.max_operand_count < 12
    assert len(many.downloads) == 2


@pytest.mark.parametrize("array_type", ARRAY_TYPES)
def test_a_lavan_step_makes_fixed_calls_and_waits_once(accelerator, array_type):
    few = record_step(create_envs("lavan", array_type, accelerator, 3, 2))
    many = record_step(create_envs("lavan", array_type, accelerator, 40, 8))
    assert many.call_count <= few.call_count
    assert len(many.downloads) == 1


def test_actions_on_the_device_cost_one_more_wait(accelerator):
    envs = create_envs("texture", "torch", accelerator, env_count=8, image_count=2)
    action_download, _ = record_step(envs, accelerator).downloads
    assert action_download == np.prod(envs.action_space.shape)


@pytest.mark.parametrize("output", [None, "probabilities", "sigmoid"])
def test_probabilities_cost_no_more_waits(accelerator, output):
    victim = Victim(lambda images: classify(images).softmax(1), output=output, device=accelerator)
    envs = make_vector_env(2, victim=victim, step="all")
    envs.reset()
    assert len(record_step(envs).downloads) == 1


@pytest.mark.parametrize("factor", [0, -1, 1.6])
def test_scores_that_stop_being_probabilities_are_rejected(accelerator, factor):
    def classify_batches_wrongly(images):
        return classify(images).softmax(1) * (1 if len(images) == 1 else factor)

    envs = make_vector_env(2, victim=classify_batches_wrongly, device=accelerator, step="all")
    envs.reset()
    with pytest.raises(InputError, match="victim returned NaN"):
        record_step(envs)


def test_a_wrongly_declared_output_is_named(accelerator):
    victim = Victim(classify, output="sigmoid", device=accelerator)
    with pytest.raises(InputError, match="output is 'sigmoid', but victim returned scores from"):
        make_vector_env(2, victim=victim)


def create_canvas(value):
    return Canvas(torch.full((3, 5, 7), value, dtype=torch.uint8))


def test_the_pool_reuses_the_rows_of_freed_canvases_and_is_then_freed(accelerator):
    key = (accelerator, (3, 5, 7), torch.uint8)
    with torch.inference_mode():
        persistent = create_canvas(255)
        gather_canvases([persistent], accelerator)
    for value in range(20):
        batch = [create_canvas(value), persistent, create_canvas(value + 1)] * 2
        images = gather_canvases(batch, accelerator)
        assert torch.equal(images.cpu(), torch.stack([canvas.pixels for canvas in batch]))
        images.zero_()
    assert len(_pools[key]._images) <= 4
    del batch, persistent
    gc.collect()
    assert key not in _pools


@pytest.mark.parametrize("feedback", FEEDBACKS)
@pytest.mark.parametrize("class_count", [2, 7, CLASS_COUNT])
def test_the_device_reduces_logits_to_the_cpus_responses(accelerator, class_count, feedback):
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(60, class_count, generator=generator)
    logits[10:20] = logits[10:20].round()  # Ties.
    logits[20:30, 0] += 20  # 1 - p(label) rounds to 0 in float32.
    logits[30:32, -1] = torch.nan
    logits[32:40:2, -1] = torch.inf
    goals = [Goal(0, 1 if row % 2 else UNTARGETED) for row in range(len(logits))]
    expected = compute_responses(logits, goals, feedback)
    actual = compute_responses(logits.to(accelerator), goals, feedback)
    is_valid = ~np.isnan(expected.log_score)
    assert np.array_equal(np.isnan(actual.log_score), ~is_valid)
    torch.testing.assert_close(
        actual.select_rows(is_valid), expected.select_rows(is_valid), rtol=1e-3, atol=1e-5
    )

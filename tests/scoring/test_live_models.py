"""Scores are those of the user's model as it is now, in any of torch's modes and any thread."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from tiny import RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import Victim, attack, heat_map

ENV_ID = "patch_env:MonochromePatch-v0"
IMAGE = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
ACTION = [10, 10, 25, 25, 255, 255, 255]
SETTINGS = {"preset": "MPA_RGB", "agent": "random", "budget": 16, "target": 1, "label": 0}

pytestmark = pytest.mark.filterwarnings("ignore::patch_env.scoring.backends.BackendWarning")


class Net(nn.Module):
    """Two convolutions, with the test's own `step` between them."""

    def __init__(self, step=lambda self, maps: maps):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.first = nn.Conv2d(3, 24, 3)
            self.second = nn.Conv2d(24, 24, 3)
            self.activation = nn.LeakyReLU(0.1)
            self.head = nn.Linear(24, 3)
        self.head.bias.data[0] += 9
        self.step = step

    def forward(self, images):
        maps = self.step(self, self.activation(self.first(images)))
        return self.head(4 * self.second(maps).relu().amax((2, 3)))


def make_envs(victim, env_count=4):
    arguments = {"image": IMAGE, "label": 0, "target": 1, "render_mode": "rgb_array"}
    envs = gym.make_vec(ENV_ID, env_count, victim=victim, color="rgb", patches=1, **arguments)
    envs.reset()
    return envs


def query_log_scores(envs, action=ACTION):
    *_, info = envs.step(np.tile(action, (envs.num_envs, 1)))
    return info["log_score"]


def compute_eager_log_score(model, image):
    images = torch.tensor(np.array(image)).permute(2, 0, 1)[None].contiguous() / 255
    return model(images).log_softmax(1)[0, 1].item()


def scale_weights(model):
    for weight in model.parameters():
        weight.data.mul_(1.2)


def set_negative_slope(model):
    model.activation.negative_slope = 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("change_model", [scale_weights, set_negative_slope])
def test_an_env_scores_the_changed_model(change_model, dtype):
    model = Net().to(dtype)
    envs = make_envs(model)
    before = query_log_scores(envs)[0]
    change_model(model)
    after = query_log_scores(envs)[0]
    expected = compute_eager_log_score(model.float(), envs.render()[0])
    assert after == pytest.approx(expected, abs=1e-4)
    assert abs(after - before) > 0.01


def test_each_attack_builds_backends_for_the_current_weights():
    eager_calls = []
    model = Net(lambda self, maps: eager_calls.append(1) or maps)
    victim = Victim(model)
    for _ in range(2):
        eager_calls.clear()
        result = attack(IMAGE, victim, **SETTINGS | {"budget": 200, "agent": "random,batch=1"})
        area_penalty = result.area * 96**2 / 400**2
        expected = compute_eager_log_score(model, result.image) - area_penalty
        assert result.reward == pytest.approx(expected, abs=1e-3)
        assert result.queries == 200
        assert 64 < len(eager_calls) < 100
        scale_weights(model)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "step",
    [
        lambda self, maps: maps + 1e-5 * torch.randn_like(maps),
        lambda self, maps: maps * (1 + (random.random() < 0.1)),
        lambda self, maps: maps * (1 + (np.random.rand() < 0.1)),
        lambda self, maps: maps * (1 + (GENERATOR.random() < 0.1)),
        lambda self, maps: maps * (1 + (np.random.default_rng().random() < 0.1)),
    ],
)
def test_a_random_model_runs_for_every_query(step):
    envs = make_envs(Victim(Net(step), backend="incremental"), 1)
    distinct_scores = set()
    while len(distinct_scores) < 2 and envs.oracle.queries < 200:
        distinct_scores.add(query_log_scores(envs)[0])
    assert len(distinct_scores) == 2
    assert envs.oracle.forward_passes == envs.oracle.queries


def clamp_inplace(self, maps):
    maps.clamp_(max=6)
    return maps


def clamp_view(self, maps):
    maps[:, :12].clamp_(max=6)
    return maps


def clamp_data(self, maps):
    maps.data = maps.data.clamp(max=6)
    return maps


def add_to_alias(self, maps):
    alias = maps
    alias += (6 - maps).clamp(max=0)
    return maps


@pytest.mark.parametrize("backend", ["onnxruntime", "incremental"])
@pytest.mark.parametrize("step", [clamp_inplace, clamp_view, clamp_data, add_to_alias])
def test_an_inplace_statement_counts_though_its_result_is_unused(step, backend):
    model = Net(step)
    # Only white reaches the clamp at 6, so the backends' checks on noise do not.
    model.first.weight.data[0] = 10
    model.first.bias.data[0] = -255
    envs = make_envs(Victim(model, backend=backend))
    actual = query_log_scores(envs)[0]
    assert actual == pytest.approx(compute_eager_log_score(model, envs.render()[0]), abs=1e-3)


def test_tracing_does_not_patch_module_call_for_other_threads():
    original_call = nn.Module.__call__
    calls_while_tracing = []

    def record_module_call(self, maps):
        if not isinstance(maps, torch.Tensor):
            calls_while_tracing.append(nn.Module.__call__)
        return maps

    query_log_scores(make_envs(Victim(Net(record_module_call), backend="incremental")))
    assert set(calls_while_tracing) == {original_call}


def test_two_threads_on_one_victim_get_their_own_scores(backend):
    model = Net(lambda self, maps: nn.functional.dropout(maps, 0.5, self.training))
    victim = Victim(model, backend=backend)
    barrier = threading.Barrier(2)

    def run_episodes(index, is_concurrent=True):
        image = np.roll(IMAGE, index, 2)[: 96 - 8 * index]
        envs = gym.make_vec(ENV_ID, 4, victim=victim, image=image, label=0, target=1, patches=1)
        envs.reset()
        if is_concurrent:
            barrier.wait(60)
        scores = [query_log_scores(envs, [n, n, n + 9, n + 9]) for n in range(12)]
        assert envs.oracle.forward_passes <= envs.oracle.queries + 12
        return np.array(scores)

    with ThreadPoolExecutor(2) as pool:
        concurrent_scores = list(pool.map(run_episodes, (0, 1)))
    serial_scores = [run_episodes(index, is_concurrent=False) for index in (0, 1)]
    assert np.allclose(concurrent_scores, serial_scores, atol=1e-4)
    assert model.training


def test_autocast_and_matmul_precision_change_no_score(backend):
    expected = query_log_scores(make_envs(Net()))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            actual = query_log_scores(make_envs(Victim(Net(), backend=backend)))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize(
    ("preset", "agent"), [("LaVAN_2%", None), ("MPA_RGB", "reinforce,batch=8"), ("MPA_RGB", "ppo")]
)
def test_an_attack_is_the_same_in_any_of_torchs_modes(mode, preset, agent):
    settings = SETTINGS | {"preset": preset, "agent": agent, "budget": 32}
    with mode():
        victim = Victim(RedRegionClassifier(), mean=0.1)
        inside = attack(create_dark_image(), victim, **settings)
    outside = attack(create_dark_image(), victim, **settings)
    assert inside.patches == outside.patches
    assert inside.reward == outside.reward


@pytest.mark.download
def test_a_named_victim_first_loaded_in_inference_mode_has_gradients_afterwards():
    name = "timm:test_resnet.r160_in1k"
    with torch.inference_mode():
        assert attack(victim=name, preset="LaVAN_48", budget=1).gradient_calls == 2
        assert heat_map(IMAGE, name).size == (160, 160)
    assert attack(victim=name, preset="LaVAN_48", budget=1).gradient_calls == 2


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return (8 * values).round() / 8

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize(
    "step",
    [
        lambda self, maps: nn.functional.instance_norm(maps),
        lambda self, maps: maps + StraightThrough.apply(maps.detach() * 0 + maps * 1e-9) * 1e9,
    ],
)
def test_lavan_gets_the_models_own_gradient_with_one_env(step):
    def observe_gradient(backend):
        victim = Victim(Net(step), backend=backend)
        env = gym.make("patch_env:LaVAN-v0", victim=victim, image=IMAGE, patch_size=40, target=1)
        observation, _ = env.reset(seed=0)
        return observation["gradient"]

    expected = observe_gradient("eager")
    assert expected.any()
    error = np.linalg.norm(observe_gradient("incremental") - expected)
    assert error <= 0.02 * np.linalg.norm(expected)

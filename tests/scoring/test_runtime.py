"""Whole forward passes on ONNX Runtime, and the routing between it and the engine."""

import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from networks import (
    MixedLayerNetwork,
    assert_matches_eager,
    create_victim,
    get_backends,
    sample_candidates,
    sample_canvas,
)
from tiny import RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import Victim, attack
from patch_env.patches import Patches
from patch_env.scoring import export
from patch_env.scoring.backends import BackendWarning
from patch_env.scoring.chunks import ChunkRunner
from patch_env.scoring.fast import MAX_EAGER_CLEAN_IMAGES
from patch_env.scoring.policy import BackendPolicy
from patch_env.scoring.selection import create_scorer
from patch_env.victims import zoo
from patch_env.victims.loaded_model import LoadedModel
from patch_env.victims.lookup import as_victim

CHECK_BATCH_SIZE = 3


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.fixture
def candidates(rng):
    """Six candidates on one image."""
    return sample_candidates(rng, [sample_canvas(rng)])


@pytest.fixture
def runtime_batches(monkeypatch):
    """The size of each batch that ONNX Runtime gets. The first is that of its check."""
    sizes = []
    run_chunks = ChunkRunner.run_chunks

    def record_and_run(self, images, score_chunk):
        sizes.append(len(images))
        return run_chunks(self, images, score_chunk)

    monkeypatch.setattr(ChunkRunner, "run_chunks", record_and_run)
    return sizes


class WithInputStep(MixedLayerNetwork):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("count", torch.zeros(()))

    def forward(self, images):
        return super().forward(self.step(self, images))


@pytest.mark.parametrize("defence", [None, "lgs"])
@pytest.mark.parametrize(
    ("create_model", "arguments"),
    [
        (MixedLayerNetwork, {}),
        (
            MixedLayerNetwork,
            {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4), "channel_order": "bgr"},
        ),
        (lambda: nn.Sequential(nn.Conv2d(1, 3, 1), MixedLayerNetwork()), {"mean": 0.4}),
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=(97, 120), depth=1), {}),
    ],
)
def test_runtime_scores_equal_eager_scores(rng, runtime_batches, create_model, arguments, defence):
    victim = as_victim(create_victim(create_model(), "onnxruntime", **arguments), defence=defence)
    for batch_size in (1, 5):
        assert_matches_eager(victim, *sample_candidates(rng, [sample_canvas(rng)], batch_size))
    assert runtime_batches == [CHECK_BATCH_SIZE, 1, 5]


def clamp_view(self, images):
    images[:, :, :9].clamp_(max=1.5)
    return images


def increment_buffer(self, images):
    self.count += 1e-9
    return images + self.count


@pytest.mark.parametrize(
    "step",
    [
        lambda self, images: -images if images.max() > 2 else images,
        lambda self, images: images / max(1, images.max().item()),
        lambda self, images: torch.from_numpy(images.numpy().clip(0, 2)),
        clamp_view,
        increment_buffer,
    ],
)
def test_a_model_that_a_trace_would_misread_stays_eager(candidates, runtime_batches, step):
    """Each would pass the comparison of scores: it differs only on other images, or later."""
    with pytest.warns(BackendWarning, match="reads a tensor's values in Python, or overwrites"):
        assert_matches_eager(create_victim(WithInputStep(step), "onnxruntime"), *candidates)
    assert not runtime_batches


def scale_when_traced(self, images):
    return images * (1 + torch.jit.is_tracing())


def test_an_export_with_other_scores_is_not_used(candidates, runtime_batches):
    victim = create_victim(WithInputStep(scale_when_traced), "onnxruntime")
    with pytest.warns(BackendWarning, match="ONNX Runtime .* scores differ"):
        assert_matches_eager(victim, *candidates)
    assert runtime_batches == [CHECK_BATCH_SIZE]


def test_a_failed_check_is_reported_once_for_a_model(candidates):
    victim = Victim(WithInputStep(scale_when_traced), output="logits")
    with pytest.warns(BackendWarning) as warnings:
        for _ in range(2):
            create_scorer(victim.create_snapshot()).score(*candidates)
    assert [warning.category for warning in warnings].count(BackendWarning) == 1


def test_a_failed_export_prints_nothing_but_the_warning(candidates, runtime_batches, capfd):
    def resize_with_antialiasing(self, images):
        return nn.functional.interpolate(images, 60, mode="bicubic", antialias=True)

    torch._C._jit_set_onnx_log_enabled(True)  # As the user's own export leaves it.
    victim = create_victim(WithInputStep(resize_with_antialiasing), "onnxruntime")
    with pytest.warns(BackendWarning, match="ONNX Runtime failed its check"):
        assert_matches_eager(victim, *candidates)
    assert not runtime_batches
    assert capfd.readouterr() == ("", "")


def test_the_eager_model_scores_a_near_tie(candidates):
    model = MixedLayerNetwork()
    model.head.weight.data[1] = model.head.weight[0]
    model.head.bias.data[:2] = 9
    actual = create_scorer(create_victim(model, "onnxruntime")).score(*candidates)
    canvases, patches = candidates
    eager_scorer = create_scorer(create_victim(model, "eager"))
    expected = [eager_scorer.score([canvases[row]], patches[[row]]).logits for row in range(6)]
    assert actual.logits.equal(torch.cat(expected))
    assert actual.passes.tolist() == [2] * 6


@pytest.fixture
def published_model(tmp_path, monkeypatch):
    """The model that any name loads. Its graphs are cached in `tmp_path`."""
    model = MixedLayerNetwork().eval()
    monkeypatch.setattr(export, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(zoo, "load_model", lambda *arguments: LoadedModel(model))
    return model


@pytest.fixture
def exported_modules(monkeypatch):
    modules = []
    export_module = export.export_module

    def record_and_export(module, images):
        modules.append(module)
        return export_module(module, images)

    monkeypatch.setattr(export, "export_module", record_and_export)
    return modules


def score_published_model(candidates, **arguments):
    assert_matches_eager(Victim("name", device="cpu", **arguments), *candidates)


def test_a_published_model_is_exported_once(candidates, published_model, exported_modules):
    score_published_model(candidates)
    score_published_model(candidates)
    assert len(exported_modules) == 1


def test_a_damaged_cached_graph_is_replaced(
    candidates, published_model, exported_modules, runtime_batches, tmp_path
):
    score_published_model(candidates)
    (path,) = tmp_path.glob("graphs/*")
    path.write_bytes(path.read_bytes()[:999])
    score_published_model(candidates)
    assert len(exported_modules) == 2
    assert runtime_batches.count(6) == 2


def test_the_graph_cache_evicts_the_oldest(candidates, published_model, tmp_path):
    score_published_model(candidates)
    (oldest,) = tmp_path.glob("graphs/*")
    for _ in range(export.MAX_CACHED_GRAPHS):
        published_model.head.bias.data += 1
        score_published_model(candidates)
    assert len(list(tmp_path.glob("graphs/*"))) == export.MAX_CACHED_GRAPHS
    assert not oldest.exists()


def test_a_users_weights_are_not_cached(candidates, published_model, exported_modules, tmp_path):
    assert_matches_eager(create_victim(MixedLayerNetwork(), "onnxruntime"), *candidates)
    assert exported_modules
    assert not list(tmp_path.iterdir())


def test_an_unwritable_cache_does_not_disable_the_runtime(
    candidates, published_model, runtime_batches, tmp_path
):
    (tmp_path / "graphs").touch()
    score_published_model(candidates)
    assert runtime_batches == [CHECK_BATCH_SIZE, 6]


def test_the_engine_takes_only_batches_of_small_patches_on_frequent_images(rng, runtime_batches):
    policy = BackendPolicy(min_multiplications=0, layer_cost=0)
    victim = Victim(MixedLayerNetwork(), output="logits", incremental=True)
    canvas = sample_canvas(rng)
    assert get_backends(victim, canvas, policy).get_runtime(takes_floats=False)

    def count_runtime_rows(canvases, patches=None):
        if patches is None:
            _, patches = sample_candidates(rng, [canvas], len(canvases))
        runtime_batches.clear()
        assert_matches_eager(victim, canvases, patches, policy)
        return sum(runtime_batches)

    assert count_runtime_rows([sample_canvas(rng) for _ in range(12)]) == 12
    assert [count_runtime_rows([canvas] * 4) for _ in range(3)] == [4, 0, 0]
    assert count_runtime_rows([canvas]) == 1
    assert count_runtime_rows([canvas, sample_canvas(rng), canvas, sample_canvas(rng)]) == 2
    large_boxes = np.array([[[0, left, 90, 90]] for left in range(4)])
    large_patches = Patches(large_boxes, torch.ones(4, 1, 3, 1, 1).byte())
    assert count_runtime_rows([canvas] * 4, large_patches) == 4


@pytest.mark.parametrize(
    ("layer_cost", "side", "uses_runtime"), [(3e6, 20, False), (3e6, 50, True), (9e6, 20, True)]
)
def test_a_light_model_needs_small_patches_for_the_engine(
    rng, runtime_batches, layer_cost, side, uses_runtime
):
    """These costs make the engine's minimum batch 8 and 22. The last never gains."""
    policy = BackendPolicy(min_weight_count=0, min_multiplications=0, layer_cost=layer_cost)
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    victim = Victim(model, output="logits", incremental=True)
    boxes = np.array([[[0, left, side, side]] for left in range(24)])
    patches = Patches(boxes, torch.ones(24, 1, 3, 1, 1).byte())
    assert_matches_eager(victim, [sample_canvas(rng)] * 24, patches, policy)
    assert bool(runtime_batches) == uses_runtime


def test_a_scorer_can_exclude_the_engine(rng, runtime_batches):
    victim = create_victim(MixedLayerNetwork(), "incremental")
    candidates = sample_candidates(rng, [sample_canvas(rng)])
    create_scorer(victim).score(*candidates)
    assert not runtime_batches
    create_scorer(victim, allows_engine=False).score(*candidates)
    assert runtime_batches == [CHECK_BATCH_SIZE, 6]


def test_a_batch_of_clean_images_triggers_the_export(rng, runtime_batches):
    victim = create_victim(MixedLayerNetwork(), "onnxruntime")
    canvases = [sample_canvas(rng), sample_canvas(rng)]
    assert_matches_eager(victim, canvases, Patches.create_empty()[[0, 0]])
    assert runtime_batches == [CHECK_BATCH_SIZE, 2]


def test_a_clean_image_uses_the_runtime_but_does_not_export(rng, runtime_batches):
    victim = create_victim(MixedLayerNetwork(), "onnxruntime")
    assert_matches_eager(victim, [sample_canvas(rng)], Patches.create_empty())
    assert not runtime_batches
    assert_matches_eager(victim, *sample_candidates(rng, [sample_canvas(rng)], 2))
    assert_matches_eager(victim, [sample_canvas(rng)], Patches.create_empty())
    assert runtime_batches == [CHECK_BATCH_SIZE, 2, 1]


def test_many_single_clean_images_trigger_the_export(rng, runtime_batches):
    scorer = create_scorer(create_victim(MixedLayerNetwork(), "onnxruntime"))
    for _ in range(MAX_EAGER_CLEAN_IMAGES + 1):
        scorer.score([sample_canvas(rng)], Patches.create_empty())
    assert runtime_batches == [CHECK_BATCH_SIZE, 1]


@pytest.mark.parametrize(("budget", "uses_runtime"), [(48, False), (96, True)])
def test_a_short_attack_on_a_users_module_skips_the_export(runtime_batches, budget, uses_runtime):
    result = attack(
        create_dark_image(),
        RedRegionClassifier(50),
        budget=budget,
        preset="MPA_RGB",
        agent="random",
    )
    assert result.queries == budget
    assert bool(runtime_batches) == uses_runtime


FORK_SCRIPT = """
import os, gymnasium as gym, torch, patch_env
torch.set_num_threads(2)
nn = torch.nn
model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
victim = patch_env.Victim(model, backend="onnxruntime", output="logits", size=64)
env_id = "patch_env:MonochromePatch-v0"
env = gym.make(env_id, victim=victim, step="all")
env.reset()
env.step(env.action_space.sample())
envs = gym.make_vec(env_id, 2, "async", {"context": "fork"}, victim=victim, step="all")
envs.reset()
envs.step_async(envs.action_space.sample())
_, _, terminated, _, _ = envs.step_wait(30)
print(terminated.all(), os.environ["ORT_DISABLE_TELEMETRY"])
envs.close()
"""


def test_the_runtime_sends_no_telemetry_and_survives_a_fork():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    command = [sys.executable, "-c", FORK_SCRIPT]
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    all_terminated, is_telemetry_disabled = output.split()
    assert all_terminated == "True"
    assert is_telemetry_disabled == "1"

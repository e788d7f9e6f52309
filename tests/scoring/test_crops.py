"""ONNX Runtime with a model's first layers on crops, and with a batch divided among threads."""

import weakref

import numpy as np
import pytest
import torch
from networks import assert_matches_eager, create_victim, get_backends, sample_canvas
from torch import nn

from patch_env.patches import Patches
from patch_env.scoring import crop_graph, crop_runtime
from patch_env.scoring.chunks import ChunkRunner
from patch_env.scoring.crop_geometry import AxisGeometry
from patch_env.scoring.crop_runtime import CropRuntime
from patch_env.scoring.selection import create_scorer

SIZE = (97, 120)


class Residual(nn.Sequential):
    def forward(self, maps):
        return maps + super().forward(maps)


class Branches(nn.ModuleList):
    def forward(self, maps):
        return torch.cat([branch(maps) for branch in self], 1)


class PositionEmbedding(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(shape))

    def forward(self, maps):
        return maps + self.embedding


def create_model(*layers):
    """Return a stem, `layers` with 32 output channels, and a head that reads every position."""
    stem = [nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU()]
    model = nn.Sequential(*stem, *layers, nn.Flatten(), nn.LazyLinear(5))
    model(torch.zeros(1, 3, *SIZE))
    return model


def create_convolution(*arguments, **options):
    return nn.Conv2d(32, 32, *arguments, **options)


def sample_boxes(rng, batch_size, box_count):
    """Return rectangles of one colour. Many touch an edge, and some are empty."""
    sizes = rng.integers(0, 12, size=(batch_size, box_count, 2))
    corners = rng.integers(-20, np.add(SIZE, 20), size=sizes.shape).clip(0, SIZE - sizes)
    colors = rng.integers(256, size=(batch_size, box_count, 3, 1, 1), dtype=np.uint8)
    return Patches(np.concatenate([corners, sizes], axis=2), torch.from_numpy(colors))


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.fixture
def cropped_rows(monkeypatch):
    """The number of candidates in each call that used crops."""
    counts = []
    score_crops = CropRuntime._score_crops

    def record_and_score(self, session, candidates):
        counts.append(len(candidates))
        return score_crops(self, session, candidates)

    monkeypatch.setattr(CropRuntime, "_score_crops", record_and_score)
    return counts


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


def create_runtime(rng, model):
    victim = create_victim(model, "onnxruntime")
    canvas = sample_canvas(rng)
    victim.probe(canvas.pixels)
    return get_backends(victim, canvas).get_runtime(takes_floats=False)


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [create_convolution(3), nn.MaxPool2d(3, 2, ceil_mode=True)],
        lambda: [create_convolution((3, 7), (1, 3), (0, 1)), nn.Hardswish()],
        lambda: [Residual(create_convolution(3, padding=2, dilation=2)), nn.AvgPool2d(3, 2, 1)],
        lambda: [create_convolution(3, padding=1), create_convolution(1, 3)],
        lambda: [Branches([nn.Conv2d(32, 16, 1), nn.Conv2d(32, 16, 5, padding=2)])],
        lambda: [
            create_convolution(3, padding=1),
            PositionEmbedding(49, 60),
            create_convolution(3),
        ],
    ],
    ids=["ceil_mode", "anisotropic", "residual", "sparse stride", "branches", "positions"],
)
def test_scores_from_crops_equal_eager_scores(rng, cropped_rows, create_layers):
    victim = create_victim(create_model(*create_layers()), "onnxruntime", mean=0.4, std=0.01)
    canvases = [sample_canvas(rng), sample_canvas(rng)] * 12
    for box_count in (1, 1, 3):
        cropped_rows.clear()
        assert_matches_eager(victim, canvases, sample_boxes(rng, len(canvases), box_count))
    assert sum(cropped_rows) >= 20


def test_a_model_with_light_first_layers_is_not_cut(rng):
    assert not isinstance(create_runtime(rng, create_model()), CropRuntime)


def test_a_cut_that_changes_the_scores_is_not_used(rng, monkeypatch):
    monkeypatch.setattr(crop_graph, "MIN_SAVED_MULTIPLICATIONS", 0)
    model = create_model(create_convolution(5, padding=2))
    assert isinstance(create_runtime(rng, model), CropRuntime)
    monkeypatch.setattr(
        AxisGeometry, "compute_crop_length", lambda self, outputs: outputs.stop - outputs.start + 3
    )
    runtime = create_runtime(rng, model)
    assert runtime is not None
    assert not isinstance(runtime, CropRuntime)


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_each_row_of_a_batch_has_its_own_scores(rng, set_thread_count, thread_count):
    set_thread_count(thread_count)
    model = create_model(create_convolution(3))
    canvases = [sample_canvas(rng) for _ in range(23)]
    patches = sample_boxes(rng, len(canvases), 1)
    victim = create_victim(model, "onnxruntime")
    create_scorer(victim).score(canvases[::2], Patches.create_empty()[[0] * 12])  # Caches them.
    assert_matches_eager(victim, canvases, patches)


def test_an_error_in_a_thread_reaches_the_caller(rng, set_thread_count):
    set_thread_count(2)
    runner = create_runtime(rng, create_model())._runner
    assert isinstance(runner, ChunkRunner)

    def fail(session, rows):
        raise RuntimeError("chunk failed")

    with pytest.raises(RuntimeError, match="chunk failed"):
        runner.run_chunks(np.zeros((4, 3, *SIZE), np.uint8), fail)


def test_a_full_cache_admits_only_clean_or_frequent_images(rng, cropped_rows, monkeypatch):
    monkeypatch.setattr(crop_runtime, "CACHE_BYTES", 0)  # One image.
    runtime = create_runtime(rng, create_model(create_convolution(3)))
    patches = Patches(np.array([[[5, 5, 9, 9]]]), torch.zeros(1, 1, 3, 1, 1, dtype=torch.uint8))

    def uses_crops(canvas):
        cropped_rows.clear()
        runtime.score([canvas], patches)
        return bool(cropped_rows)

    first_canvas = sample_canvas(rng)
    runtime.score([first_canvas], Patches.create_empty())
    assert uses_crops(first_canvas)
    second_canvas = sample_canvas(rng)
    assert not any(uses_crops(second_canvas) for _ in range(crop_runtime.MIN_MISSES_TO_EVICT))
    assert uses_crops(second_canvas)
    assert not uses_crops(first_canvas)


def test_the_cache_does_not_keep_an_image_alive(rng):
    runtime = create_runtime(rng, create_model(create_convolution(3)))
    canvas = sample_canvas(rng)
    runtime.score([canvas], Patches.create_empty())
    reference = weakref.ref(canvas)
    del canvas
    assert reference() is None

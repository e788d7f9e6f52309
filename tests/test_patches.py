"""The painter, and the geometry of boxes."""

import numpy as np
import pytest
import torch
from tiny import RedRegionClassifier, create_dark_image

from patch_env import attack
from patch_env.boxes import compute_coverage, compute_union_area
from patch_env.patches import (
    CPU,
    MIN_VECTORIZED_BATCH,
    Canvas,
    Patches,
    paint_canvases,
    paint_canvases_as_floats,
    to_unit,
)

HEIGHT, WIDTH = 20, 31


def sample_boxes(rng, batch_size, box_count):
    corners = rng.integers((HEIGHT, WIDTH), size=(batch_size, box_count, 2))
    return np.concatenate([corners, rng.integers((HEIGHT + 1, WIDTH + 1) - corners)], axis=2)


def sample_pixels(rng, *shape):
    return torch.from_numpy(rng.integers(256, size=shape, dtype=np.uint8))


@pytest.mark.parametrize("box_count", range(6))
def test_area_and_coverage_agree_with_the_painted_pixels(box_count):
    boxes = sample_boxes(np.random.default_rng(0), 40, box_count)
    canvas = Canvas(torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8))
    fills = torch.ones(40, box_count, 3, 1, 1, dtype=torch.uint8)
    is_covered = paint_canvases([canvas] * 40, Patches(boxes, fills))[:, 0].numpy() > 0
    assert np.array_equal(compute_coverage(boxes, HEIGHT, WIDTH), is_covered)
    assert np.array_equal(compute_union_area(boxes), is_covered.sum((1, 2)))


@pytest.mark.parametrize("fill_size", [(1, 1), (4, 6), (HEIGHT, WIDTH)])
def test_a_vectorised_batch_equals_its_rows_painted_alone(fill_size):
    rng = np.random.default_rng(0)
    batch_size = MIN_VECTORIZED_BATCH
    boxes = sample_boxes(rng, batch_size, 3)
    if fill_size == (4, 6):
        boxes[..., :2] = np.minimum(boxes[..., :2], (HEIGHT - 4, WIDTH - 6))
        boxes[..., 2:] = fill_size
    boxes[rng.random((batch_size, 3)) < 0.3] = 0
    patches = Patches(boxes, sample_pixels(rng, batch_size, 3, 3, *fill_size))
    canvases = list(map(Canvas, sample_pixels(rng, batch_size, 3, HEIGHT, WIDTH)))
    expected = torch.cat(
        [paint_canvases([canvas], patches[[row]]) for row, canvas in enumerate(canvases)]
    )
    assert torch.equal(paint_canvases(canvases, patches), expected)
    assert torch.equal(paint_canvases_as_floats(canvases, patches, CPU), to_unit(expected))


def test_large_images_are_converted_to_the_same_floats():
    rng = np.random.default_rng(0)
    first, second = map(Canvas, sample_pixels(rng, 2, 3, 40, 50))
    canvases = [first, first, second, first]
    patches = Patches(sample_boxes(rng, 4, 2), sample_pixels(rng, 4, 2, 3, 1, 1))
    expected = to_unit(paint_canvases(canvases, patches))
    assert torch.equal(paint_canvases_as_floats(canvases, patches, CPU), expected)


def test_a_victim_may_retain_the_images_that_it_receives():
    references = []
    copies = []

    def classify_and_retain(images):
        references.append(images[0].numpy())
        copies.append(references[-1].copy())
        return RedRegionClassifier(50)(images)

    attack(create_dark_image(), classify_and_retain, preset="MPA_RGB", agent="random", budget=64)
    assert len(references) > 4
    assert all(map(np.array_equal, references, copies, strict=True))

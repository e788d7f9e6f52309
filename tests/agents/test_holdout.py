"""Training never sees an image on which it is evaluated."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, train
from patch_env.agents.learning.holdout import split_tasks
from patch_env.inputs.tasks import read_tasks


def create_tasks(pixel_values):
    """Return one task for each value, whose 1 x 1 image has that value."""
    return read_tasks([np.full((1, 1, 3), value, np.uint8) for value in pixel_values])


def get_pixel_values(tasks):
    return [int(task.image[0, 0, 0]) for task in tasks]


@pytest.mark.parametrize("rows_per_image", [1, 3])
def test_the_victim_scores_no_held_out_image_during_training(rows_per_image, textures, tmp_path):
    images = [create_dark_image(seed) for seed in range(20)]
    clean_images = torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255
    model = RedRegionClassifier(50)
    trained_indices = set()
    evaluated_indices = set()

    def classify(batch):
        # [batch, images]: the fraction of equal pixels, which a patch lowers only a little.
        similarity = (batch[:, None] == clean_images).flatten(2).float().mean(2)
        _, image_indices = ((similarity > 0.5) & (similarity < 1)).nonzero(as_tuple=True)
        # Training scores a batch of episodes, and evaluation one image at a time.
        indices = trained_indices if len(batch) > 1 else evaluated_indices
        indices.update(image_indices.tolist())
        return model(batch)

    tasks = [(image, 0) for image in images for _ in range(rows_per_image)]
    options = {"dictionary": textures, "preset": "TPA_N2_4%", "envs": 16, "eval_every": 10**6}
    train(tasks, tmp_path, 192, victim=classify, budget=1, **options)

    assert len(evaluated_indices) == 2
    assert trained_indices == set(range(20)) - evaluated_indices


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.integers(0, 20), max_size=60).filter(lambda values: len(set(values)) > 1))
def test_the_split_partitions_the_rows_by_image(pixel_values):
    split = split_tasks(create_tasks(pixel_values), None)
    training_values = get_pixel_values(split.training)
    held_out_values = get_pixel_values(split.held_out)
    assert set(training_values).isdisjoint(held_out_values)
    assert sorted(training_values + held_out_values) == sorted(pixel_values)
    assert len(set(held_out_values)) == -(-len(set(pixel_values)) // 10)


def test_distinct_images_keep_the_split_that_stored_checkpoints_have():
    split = split_tasks(create_tasks(range(30)), None)
    assert get_pixel_values(split.held_out) == np.random.default_rng(0).permutation(30)[:3].tolist()


def test_the_evaluation_limit_keeps_every_held_out_image():
    split = split_tasks(create_tasks([value for value in range(11) for _ in range(101)]), None)
    assert len(split.held_out) == 100
    assert len(set(get_pixel_values(split.held_out))) == 2
    assert len(set(get_pixel_values(split.training))) == 9


def test_eval_tasks_are_excluded_from_training_whatever_their_file_format(tmp_path):
    Image.fromarray(create_dark_image(0)).save(tmp_path / "original.png")
    Image.fromarray(create_dark_image(0)).save(tmp_path / "copy.bmp")
    tasks = read_tasks([tmp_path / "original.png", create_dark_image(0), create_dark_image(1)])
    split = split_tasks(tasks, read_tasks([tmp_path / "copy.bmp"]))
    assert [task.name for task in split.training] == ["item 2"]


@pytest.mark.parametrize("eval_tasks", [None, create_tasks([7])])
def test_a_split_without_training_images_raises(eval_tasks):
    with pytest.raises(InputError, match="an image that is not held out"):
        split_tasks(create_tasks([7, 7]), eval_tasks)

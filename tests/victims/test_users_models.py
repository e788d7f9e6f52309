"""Models in the forms that users pass them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import InputError, Victim, attack
from patch_env.cli import main

SETTINGS = {"preset": "MPA_RGB", "agent": "random", "budget": 20}


def create_cnn(class_count):
    """Return a model in training mode, in which its batch norm and dropout change the scores."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, class_count),
    )


@pytest.mark.parametrize(
    ("class_count", "size"), [(2, (32, 32)), (21_000, (384, 384)), (5, (40, 90))]
)
def test_any_class_count_and_size_in_training_mode_and_data_parallel(class_count, size):
    image = np.random.default_rng(0).random((*size, 3))
    model = create_cnn(class_count)
    parallel_model = nn.DataParallel(model).cpu()
    actual = attack(image, parallel_model, **SETTINGS)
    assert model.training
    assert actual.image.size == size[::-1]
    expected = attack(image, model.eval(), **SETTINGS)
    assert actual.patches == expected.patches
    assert actual.reward == expected.reward


@pytest.mark.parametrize("wrap", [lambda model: model.forward, lambda model: lambda x: model(x)])
def test_a_function_that_calls_a_model_in_training_mode(wrap):
    model = create_cnn(5)
    actual = attack(create_dark_image(), wrap(model), **SETTINGS)
    assert all(module.training for module in model.modules())
    assert not model[1].num_batches_tracked
    assert actual.reward == attack(create_dark_image(), model.eval(), **SETTINGS).reward


@pytest.mark.parametrize(
    "quantise",
    [torch.Tensor.bfloat16, lambda probabilities: probabilities.round(decimals=2)],
    ids=["bfloat16", "rounded"],
)
def test_quantised_probabilities_are_read_as_probabilities(quantise):
    expected = torch.tensor([0.654, 0.173, 0.173])
    victim = Victim(lambda images: quantise(expected.expand(len(images), 3)))
    actual = victim.predict(victim.prepare(create_dark_image())).softmax(0)
    assert actual.tolist() == pytest.approx(expected.tolist(), abs=0.01)


def score_up_to_three_arrays(images):
    if len(images.astype(np.float32)) > 3:
        raise ValueError("payload too large")
    return RedRegionClassifier()(torch.from_numpy(images)).numpy()


def test_a_batch_limit_of_zero_is_rejected():
    with pytest.raises(InputError, match="batch_limit must be"):
        Victim(RedRegionClassifier(), batch_limit=0)


def test_errors_name_the_numpy_and_batch_limit_arguments():
    with pytest.raises(AttributeError, match="numpy=True"):
        attack(create_dark_image(), score_up_to_three_arrays, **SETTINGS)
    with pytest.raises(ValueError, match="batch_limit"):
        attack(create_dark_image(), Victim(score_up_to_three_arrays, numpy=True), **SETTINGS)
    victim = Victim(score_up_to_three_arrays, numpy=True, batch_limit=3)
    expected = attack(create_dark_image(), RedRegionClassifier(), **SETTINGS)
    assert attack(create_dark_image(), victim, **SETTINGS).patches == expected.patches


def test_a_transformers_model():
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], num_labels=5)
    model = transformers.ResNetForImageClassification(config).eval()
    actual = attack(create_dark_image(), model, **SETTINGS)
    expected = attack(create_dark_image(), lambda images: model(images).logits, **SETTINGS)
    assert actual.patches == expected.patches
    assert actual.reward == pytest.approx(expected.reward)


def test_nan_scores_raise():
    with pytest.raises(InputError, match="NaN"):
        attack(
            create_dark_image(),
            lambda images: RedRegionClassifier()(images) / images.amax().lt(0.1),
            **SETTINGS,
        )


def raise_on_white_corner(images):
    if images[:, :, 0, 0].eq(1).all():
        raise RuntimeError("the service is down")
    return RedRegionClassifier()(images)


@pytest.fixture
def failing_victim_options(task_list):
    """Command-line options for a victim that raises on 1.png of `task_list`."""
    image = create_dark_image(1)
    image[0, 0] = 255
    Image.fromarray(image).save(task_list.parent / "1.png")
    return [f"--victim={__name__}:raise_on_white_corner", "--preset=MPA_RGB", "--budget=9"]


def test_bench_finishes_the_other_tasks_of_a_victim_that_raises(
    task_list, failing_victim_options, tmp_path
):
    options = [f"--tasks={task_list}", *failing_victim_options, f"--out={tmp_path / 'run'}"]
    assert main(["bench", *options]) == 2
    lines = (tmp_path / "run/results.jsonl").read_text().splitlines()
    is_error = [json.loads(line)["status"] == "error" for line in lines]
    assert is_error == [False, True, False, False]


def test_attack_prints_the_victims_error_on_one_line(failing_victim_options, tmp_path, capsys):
    options = [*failing_victim_options, f"--out={tmp_path / 'run'}"]
    assert main(["attack", str(tmp_path / "1.png"), *options]) == 1
    last_line = capsys.readouterr().err.strip().splitlines()[-1]
    assert last_line.startswith("patchattack: RuntimeError: the service is down")


def test_an_oversized_image_raises_before_the_model_runs():
    model = CountingClassifier()
    with pytest.raises(InputError, match="80,000,000 pixels"):
        attack(Image.new("1", (10_000, 9_000)), Victim(model), **SETTINGS)
    assert not model.call_count

"""`attack_batch`: its results, its tensors, its common forward passes and its input checks."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import InputError, Victim, attack, attack_batch
from patch_env.agents import concurrency
from patch_env.agents.attack import attack_task, attack_tasks, collect_results
from patch_env.agents.experiment import create_experiment
from patch_env.agents.settings import AttackSettings
from patch_env.inputs.tasks import Task
from patch_env.scoring import backends

RECTANGLES = {"preset": "MonochromePatch-v0,color=rgb", "budget": 12}


def create_batch(row_count=4):
    pixels = np.stack([create_dark_image(seed) for seed in range(row_count)])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def create_float_batch(row_count=4):
    """Return dark images whose values lie between the 8-bit levels."""
    generator = torch.Generator().manual_seed(0)
    return 0.04 * torch.rand(row_count, 3, SIDE, SIDE, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"feedback": "label"},
        {"preset": "TPA_N3_4%", "agent": "guided"},
        {"preset": "MPA_RGB"},
        {"preset": "Pixel_12"},
        {"preset": "DevoPatch"},
        {"preset": "LaVAN_4%"},
        {"preset": "MPA_Gray", "agent": "a2c,batch=4"},
    ],
    ids=str,
)
def test_each_row_gets_the_result_of_a_separate_attack(settings):
    images = create_batch(3)
    model = RedRegionClassifier(1.5)
    batch = attack_batch(images, model, budget=8, concurrency=2, **settings)
    for row, image in enumerate(images):
        expected = attack(image, model, budget=8, **settings)
        assert batch.success[row] == expected.success
        assert batch.queries[row] == expected.queries
        assert batch.area[row] == pytest.approx(expected.area)
        expected_image = torch.from_numpy(np.array(expected.image)).permute(2, 0, 1) / 255
        torch.testing.assert_close(batch.images[row], expected_image, rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize(
    ("preset", "expected_call_count"), [("TPA_N8_2%", 1 + 5 + 1), ("LaVAN_2%", 1 + 1 + 5 + 1)]
)
def test_each_forward_pass_covers_all_rows(preset, expected_call_count):
    model = CountingClassifier(500)
    attack_batch(create_batch(6), model, preset=preset, budget=5)
    probe_call_count = 2
    assert model.call_count == probe_call_count + expected_call_count


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_pixels_outside_the_patches_equal_the_input(dtype):
    images = create_float_batch().to(dtype).requires_grad_()
    original = images.detach().clone()
    batch = attack_batch(images, RedRegionClassifier(1), **RECTANGLES)
    assert batch.images.dtype == dtype
    assert not batch.images.requires_grad
    assert torch.equal(images, original)
    for row, result in enumerate(batch.results):
        is_patched = torch.zeros(SIDE, SIDE, dtype=torch.bool)
        for top, left, height, width in (patch["box"] for patch in result.patches):
            is_patched[top : top + height, left : left + width] = True
        assert torch.equal((batch.images[row] != original[row]).any(0), is_patched)


def test_8_bit_images_stay_8_bit():
    images = create_batch()
    expected = attack_batch(images, RedRegionClassifier(1), **RECTANGLES).images
    batch = attack_batch((images * 255).round().byte(), RedRegionClassifier(1), **RECTANGLES)
    assert torch.equal(batch.images / 255, expected)


def test_a_success_holds_on_the_returned_image_and_not_only_on_its_8_bit_form():
    def classify(images):
        """Any bright patch fools it on a black background, and only a large one on any other."""
        bright_fraction = (images.amax(1) > 0.1).float().mean((1, 2))
        is_background_black = images.amax(1).flatten(1).amin(1) == 0
        threshold = torch.where(is_background_black, 1e-4, 0.3)
        return 10 * torch.stack([threshold, bright_fraction, -threshold], 1)

    images = torch.full((4, 3, SIDE, SIDE), 0.001) + torch.arange(4).view(4, 1, 1, 1) / 1e4
    batch = attack_batch(images, Victim(classify, output="logits"), **RECTANGLES | {"budget": 200})
    assert batch.success.all()
    assert (classify(batch.images).argmax(1) == 1).all()


def test_a_misclassified_row_is_returned_unchanged():
    images = create_float_batch(2)
    batch = attack_batch(images, RedRegionClassifier(1), torch.tensor([2, 0]), **RECTANGLES)
    assert batch.already_wrong.tolist() == [True, False]
    assert batch.success.tolist() == [False, True]
    assert batch.queries[0] == 0
    assert batch.area[0] == 0
    assert torch.equal(batch.images[0], images[0])


@pytest.mark.parametrize(
    "targets", [1, torch.tensor(1), [1, 1], np.ones(2, int), torch.ones(2).long()]
)
def test_classes_may_be_one_value_or_one_for_each_row(targets):
    batch = attack_batch(create_batch(2), RedRegionClassifier(), 0, targets, **RECTANGLES)
    assert [(result.label, result.target) for result in batch.results] == [(0, 1), (0, 1)]


def test_an_empty_batch_gives_empty_tensors():
    batch = attack_batch(create_batch()[:0], RedRegionClassifier(), torch.zeros(0).long())
    assert batch.images.shape == (0, 3, SIDE, SIDE)
    assert batch.success.shape == batch.queries.shape == batch.area.shape == (0,)


def test_images_of_another_size_are_returned_as_the_victim_scored_them():
    images = nn.functional.interpolate(create_batch(2), (60, 80)).double()
    model = RedRegionClassifier(1)
    batch = attack_batch(images, model, size=SIDE, **RECTANGLES)
    assert batch.images.shape == (2, 3, SIDE, SIDE)
    assert batch.images.dtype == torch.float64
    assert model(batch.images.float()).argmax(1).tolist() == [1, 1]


@pytest.mark.parametrize("preset", ["TPA_N8_2%", "LaVAN_4%"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_torch_mode_changes_nothing(mode, preset):
    model = RedRegionClassifier(1.5)
    batches = []
    for create_context in (nullcontext, mode):
        with create_context():
            batches.append(attack_batch(create_float_batch(2), model, preset=preset, budget=3))
    assert torch.equal(batches[0].images, batches[1].images)
    assert not batches[1].images.is_inference()


def create_network():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = [nn.Conv2d(3, 16, 5, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize("preset", ["TPA_N8_2%", "LaVAN_4%"])
def test_a_module_in_training_is_neither_changed_nor_exported(preset, monkeypatch):
    model = create_network()
    model(create_batch()).sum().backward()
    expected_state = {name: value.clone() for name, value in model.state_dict().items()}
    expected_gradients = [weight.grad.clone() for weight in model.parameters()]
    monkeypatch.setattr(backends, "InferenceBackends", lambda *_: pytest.fail("it was exported"))
    attack_batch(create_batch(), model, preset=preset, budget=3)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(dict(model.state_dict()), expected_state, rtol=0, atol=0)
    gradients = [weight.grad for weight in model.parameters()]
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda model: model, Victim], ids=["module", "Victim"])
def test_a_module_that_changes_between_calls_is_followed(wrap):
    model = create_network()
    victim = wrap(model)
    for top_class in (1, 2):
        model[-1].bias.data[top_class] += 10**top_class
        batch = attack_batch(create_batch(2), victim, budget=2)
        assert [result.prediction for result in batch.results] == [top_class, top_class]


def replace_pixel(value):
    images = create_batch()
    images[2, 1, 5, 5] = value
    return images


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": replace_pixel(torch.nan)}, "row 2 of images holds NaN"),
        ({"images": replace_pixel(-torch.inf)}, "row 2 of images holds NaN or infinite"),
        ({"images": replace_pixel(-2)}, r"row 2 of images must be in \[0, 1\].*normalised"),
        ({"images": replace_pixel(255)}, r"row 2 of images must be in \[0, 1\].*by 255"),
        ({"images": [*create_batch(2), torch.zeros(3, 9, 9)]}, r"row 2 of images is \[3, 9, 9\]"),
        ({"images": create_batch()[0]}, r"must be \[batch, 3, height, width\]; got \[3, 48, 48\]"),
        ({"images": create_batch().long()}, "got torch.int64"),
        ({"images": create_batch().numpy()}, "must be a tensor"),
        ({"labels": [0, 0]}, "labels must be one class, or one for each of the 4 images; got 2"),
        ({"labels": [0, 0, 7, 0]}, "row 2: label"),
        ({"labels": torch.eye(4)}, "row 0: label"),
        ({"labels": 0, "targets": [1, 1, 0, 1]}, "row 2: target must differ"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"label": 0}, "label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_named(arguments, message):
    defaults = {"images": create_batch(), "victim": RedRegionClassifier()}
    with pytest.raises(InputError, match=message):
        attack_batch(**defaults | RECTANGLES | arguments)


class BatchSizeDependent(nn.Module):
    """Its last digits depend on the other rows, as a kernel's rounding may."""

    def __init__(self):
        super().__init__()
        self.network = create_network()

    def forward(self, images):
        logits = self.network(images)
        return logits + 1e-5 * logits.mean(0)


@pytest.mark.parametrize(
    ("create_model", "agent", "is_batched"),
    [
        (create_network, "learned", True),
        (create_network, "guided", False),
        (BatchSizeDependent, "learned", False),
    ],
)
def test_a_cpu_batches_by_default_only_if_no_record_changes(
    create_model, agent, is_batched, monkeypatch
):
    monkeypatch.setattr(concurrency, "MIN_REPEATABLE_TASK_COUNT", 5)
    settings = AttackSettings(victim=create_model(), size=SIDE, agent=agent, budget=4, device="cpu")
    experiment = create_experiment(settings)
    tasks = [Task(image) for image in create_batch(5)]
    assert (concurrency.plan_batches(experiment, tasks).concurrency > 1) == is_batched
    for task, result in zip(tasks, collect_results(attack_tasks(experiment, tasks)), strict=True):
        expected = attack_task(experiment, task)
        assert result.record() | {"seconds": 0} == expected.record() | {"seconds": 0}


def test_the_adversarial_training_example_makes_a_model_robust(capsys):
    example = Path(__file__).parents[2] / "examples" / "adversarial_training.py"
    # Brightness separates the classes, but so does blueness, which a patch changes less.
    images = create_batch(8)
    labels = torch.arange(8) % 2
    images[labels == 1, 2] += 0.1
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[-1].weight.data = torch.tensor([[0.0, 0, 0], [20, 20, 10]])
    model[-1].bias.data = torch.tensor([1.6, 0])
    train = runpy.run_path(str(example))["train"]
    train(model, [(images, labels)], epochs=12, learning_rate=0.1, budget=2)
    accuracies = [int(line.split()[-1][:-1]) for line in capsys.readouterr().out.splitlines()]
    assert accuracies[-1] > accuracies[0]

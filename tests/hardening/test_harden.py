"""`harden_model` and `patchattack harden`, on a classifier that relies on one image corner."""

import json
import shlex

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from patch_env import DefendedModel, InputError, RegressionError, Victim, harden_model
from patch_env.cli import create_parser, main
from patch_env.hardening.labelled_images import split_images
from patch_env.hardening.measurement import Accuracy, HeldOutEvaluator
from patch_env.hardening.trainable import TrainableModel
from patch_env.hardening.trainer import Trainer
from patch_env.inputs.tasks import read_tasks
from patch_env.victims import lookup

SIDE = 6
SETTINGS = {"area": 25, "epochs": 8, "learning_rate": 0.05, "progress": False}
"""At this area there are 16 masks of 3 x 3 pixels, so a certificate takes only 136 passes."""


class CornerClassifier(nn.Module):
    """Class 0 if the top left pixel is red, and 1 if it is green. If it is masked, class 2 wins."""

    def __init__(self, class_count=3):
        super().__init__()
        self.head = nn.Linear(3 * SIDE**2, class_count)
        weight = torch.zeros(class_count, 3, SIDE, SIDE)
        weight[:3, :, 0, 0] = 4 * torch.eye(3)
        self.head.weight.data = weight.flatten(1)
        self.head.bias.data = 0.5 * (torch.arange(class_count) == 2)

    def forward(self, images):
        return self.head((images - 0.5).view(len(images), -1))  # `view` rejects channels-last.


def create_tasks(count=30, class_count=3):
    """Return (image, label) pairs. In all of an image, the channel of its label is brightest."""
    rng = np.random.default_rng(0)
    labels = np.arange(count) % class_count
    images = rng.integers(60, 100, (count, SIDE, SIDE, 3)) + 120 * np.eye(3)[labels, None, None]
    return list(zip(images.astype(np.uint8), labels.tolist(), strict=True))


def stack_images(tasks):
    return torch.tensor(np.stack([image for image, _ in tasks])).permute(0, 3, 1, 2).contiguous()


def harden(directory, model=None, tasks=None, **settings):
    model = CornerClassifier() if model is None else model
    return harden_model(model, tasks or create_tasks(), directory, **SETTINGS | settings)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return harden(tmp_path_factory.mktemp("hardened"))


def test_the_written_model_is_certified_on_new_images(result):
    new_tasks = create_tasks(36)[30:]
    labels = [label for _, label in new_tasks]

    def count_certified(path):
        victim = Victim(CornerClassifier(), checkpoint=path, size=SIDE)
        model = DefendedModel(victim, area=25, batch_size=99)
        return model.certify(stack_images(new_tasks), labels).sum()

    assert count_certified(result.initial_path) == 2
    assert count_certified(result.model_path) == 6
    assert result.before.certified == 1 / 3
    assert result.after.certified == 1


def test_the_result_and_the_curves_are_stored(result):
    directory = result.model_path.parent
    stored = json.loads((directory / "hardening.json").read_text())
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    assert stored["after"] == result.after.model_dump()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 9))
    assert [event.step for event in events.Scalars("held_out/certified")] == [0, 8]


def test_the_users_model_and_generators_are_unchanged(tmp_path):
    model = CornerClassifier()
    expected_weight = model.head.weight.clone()
    expected_state = torch.get_rng_state()
    harden(tmp_path, model, flip=True)
    assert torch.equal(model.head.weight, expected_weight)
    assert model.training
    assert model.head.weight.grad is None
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch, result):
    run_step = Trainer.run_step
    steps = []

    def raise_at_sixth_step(trainer, step):
        steps.append(step)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return run_step(trainer, step)

    monkeypatch.setattr(Trainer, "run_step", raise_at_sixth_step)
    with pytest.raises(KeyboardInterrupt):
        harden(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    resumed = harden(tmp_path)
    assert resumed.model_path.read_bytes() == result.model_path.read_bytes()
    assert harden(tmp_path) == resumed
    assert steps == [0, 1, 2, 3, 4, 5, 4, 5, 6, 7]


def test_the_checkpoint_with_the_best_estimate_is_written(tmp_path, monkeypatch):
    estimates = iter([0.2, 0.9, 0.9, 0.5])
    weights = []

    def record_weight(evaluator, victim):
        weights.append(victim.network.model.head.weight)
        return next(estimates)

    monkeypatch.setattr(HeldOutEvaluator, "estimate_certified", record_weight)
    result = harden(tmp_path)
    assert result.best_step == 6
    assert torch.equal(safetensors.torch.load_file(result.model_path)["head.weight"], weights[2])


def test_another_run_cannot_use_the_directory(result):
    directory = result.model_path.parent
    with pytest.raises(InputError, match="Pass --seed 0"):
        harden(directory, seed=1)
    with pytest.raises(InputError, match="tasks_sha256"):
        harden(directory, tasks=create_tasks(31))
    with pytest.raises(InputError, match="weights_sha256"):
        harden(directory, checkpoint=result.model_path)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.pt"])
def test_the_original_checkpoint_is_never_overwritten(tmp_path, name):
    save = torch.save if name.endswith(".pt") else safetensors.torch.save_file
    save(CornerClassifier().state_dict(), tmp_path / name)
    expected = (tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="new --out"):
        harden(tmp_path, checkpoint=tmp_path / name)
    assert (tmp_path / name).read_bytes() == expected


def test_copies_of_held_out_images_are_not_trained_on():
    victim = Victim(CornerClassifier(), classes=3)
    images = split_images(victim, read_tasks(create_tasks() * 2), None)
    training_pixels = images.training.load_batch(np.arange(len(images.training)))
    assert sorted(images.held_out.labels) == [0, 1, 2]
    assert len(images.training) == 54
    for pixels in images.held_out.load_batch(np.arange(3)):
        assert not (training_pixels == pixels).flatten(1).all(1).any()


def test_restricted_classes_keep_their_indices_and_others_are_never_predicted(tmp_path):
    result = harden(tmp_path, CornerClassifier(5), restrict_classes=True)
    victim = Victim(CornerClassifier(5), checkpoint=result.model_path)
    probabilities = victim.logits(stack_images(create_tasks(3)) / 255).softmax(1)
    assert probabilities.argmax(1).tolist() == [0, 1, 2]
    assert not probabilities[:, 3:].any()
    assert result.removed_class_count == 2


def test_only_a_cnns_early_layers_are_frozen():
    model = nn.Sequential(
        nn.Conv2d(3, 2, 4, 4), nn.Conv2d(2, 200, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    victim = Victim(model, size=32, output="logits")
    trainable = TrainableModel(victim, torch.zeros(2, 3, 32, 32, dtype=torch.uint8))
    assert [len(weight) for weight in trainable.parameters] == [200, 200]


class NoGradients(CornerClassifier):
    def forward(self, images):
        return super().forward(images).detach()


class RandomScores(CornerClassifier):
    def forward(self, images):
        return super().forward(images + torch.rand_like(images))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "model.onnx"}, "cannot train the file model.onnx"),
        ({"model": lambda images: images.mean((2, 3))}, "needs a torch module"),
        ({"model": NoGradients()}, "needs gradients"),
        ({"model": RandomScores()}, "is random"),
        ({"model": CornerClassifier(5)}, "cover 3 of the victim's 5 .* --restrict-classes"),
        (
            {"model": nn.Sequential(CornerClassifier(5), nn.Tanh()), "restrict_classes": True},
            "ends in a linear layer",
        ),
        ({"tasks": [image for image, _ in create_tasks()]}, "needs a label for every image"),
        ({"tasks": create_tasks(9)}, "too few images"),
        ({"tasks": create_tasks(9) * 2}, "too few images"),
        ({"tasks": create_tasks(class_count=1)}, "at least 2 classes"),
        ({"tasks": [*create_tasks(), (Image.new("RGB", (9, 9)), 0)]}, "several sizes"),
        ({"eval_tasks": create_tasks()}, "that eval_tasks lacks"),
        ({"area": 100}, "cover the whole image"),
        ({"recipe": "mixup"}, "recipe must be"),
        ({"epoch": 1}, "epoch is not a known setting"),
        ({"max_clean_drop": -1}, "max_clean_drop"),
    ],
)
def test_invalid_input_raises_before_any_work(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        harden(tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("clean", "certified", "expected"),
    [
        (0.85, 0.6, None),
        (0.9, 0.5, None),
        (0.84, 0.6, "clean"),
        (0.89, 0.5, "clean"),
        (0.95, 0.49, "certified"),
    ],
)
def test_what_counts_as_a_regression(result, clean, certified, expected):
    changed = result.replace(
        before=Accuracy(undefended=0.9, clean=0.9, certified=0.5),
        after=Accuracy(undefended=0.9, clean=clean, certified=certified),
    )
    regression = changed.find_regression(max_clean_drop=5)
    assert (regression and regression.split()[0]) == expected


def test_a_worse_model_raises(tmp_path):
    mislabelled_tasks = [(image, (label + 1) % 3) for image, label in create_tasks()]
    with pytest.raises(RegressionError, match="certified accuracy fell") as caught:
        harden(tmp_path, tasks=mislabelled_tasks, eval_tasks=create_tasks(33)[30:], epochs=20)
    assert caught.value.result.after.certified == 0


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The arguments of `harden` for a directory of images, and an importable victim."""
    for number, (image, label) in enumerate(create_tasks()):
        path = tmp_path / f"images/{label}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    monkeypatch.setattr(lookup, "import_named", lambda name, argument: CornerClassifier())
    monkeypatch.chdir(tmp_path)
    return shlex.split(
        f"harden --victim my:model --size {SIDE} --tasks images --area 25 --learning-rate 0.05 "
        "--out 'my model'"
    )


def test_the_command_prints_both_accuracies_and_an_evaluate_command(command, capsys):
    assert main(command) == 0
    lines = capsys.readouterr().out.splitlines()
    options = create_parser().parse_args(shlex.split(lines[-1])[1:])
    assert lines[4].split() == ["after", "100.0", "100.0", "100.0"]
    assert options.checkpoint == ["my model/initial.safetensors", "my model/model.safetensors"]
    assert options.size == [str(SIDE)]
    assert options.defence == ["patchcleanser,area=25"]


def test_the_command_fails_if_the_model_got_worse(command, tmp_path, capsys):
    (tmp_path / "wrong.csv").write_text("image,label\nimages/0/0.png,2\n")
    model = CornerClassifier()
    model.head.bias.data[2] = 3  # Every image is then certified as class 2.
    torch.save(model.state_dict(), tmp_path / "constant.pt")
    assert main([*command, "--eval-tasks", "wrong.csv", "--checkpoint", "constant.pt"]) == 3
    assert "got worse: certified accuracy fell from 100.0% to 0.0%" in capsys.readouterr().err

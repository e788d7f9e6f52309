"""The check that stored results and a new request belong to the same experiment."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from patch_env import InputError, Victim
from patch_env.identity.check import VictimCheck, format_differences, require_same_experiment
from patch_env.identity.hashes import hash_path, hash_tasks
from patch_env.identity.probe import Probe, StoredResult, create_probe, is_same_probe
from patch_env.inputs.tasks import read_tasks

SIDE = 16


def create_gray_image(level):
    return np.full((SIDE, SIDE, 3), level, np.uint8)


IMAGES = [create_gray_image(level) for level in (230, 220, 210, 200, 190)]


def create_victim(threshold, answer="scores", noise=0.0):
    """Class 1 if the mean pixel value, plus Gaussian noise, exceeds `threshold`."""

    def classify(images):
        brightness = images.mean((1, 2, 3))
        if noise:
            brightness = brightness + noise * torch.randn(len(images))
        margin = 10 * (brightness - threshold)
        logits = torch.stack([-margin, margin], 1)
        return logits.argmax(1) if answer == "label" else logits

    output = "logits" if answer == "scores" else None
    return Victim(classify, size=SIDE, classes=2, output=output, device="cpu")


def check_victim(victim, probe, results=()):
    stored_probe = probe and Probe(**probe.to_json_dict())
    require_same_experiment(Path("out"), {}, {}, VictimCheck(victim, stored_probe, IMAGES, results))


def test_a_changed_setting_is_named_with_the_option_that_restores_it():
    with pytest.raises(InputError) as raised:
        require_same_experiment(Path("out"), {"seed": 0}, {"seed": 1})
    assert str(raised.value) == (
        "cannot resume out: stored seed=0, requested seed=1. Pass --seed 0 or a new --out directory"
    )


@pytest.mark.parametrize(
    ("stored", "requested", "expected"),
    [
        ({"a": {"b": 1}}, {"a": {"b": 2}}, "stored a.b=1, requested a.b=2"),
        ({"a": 1}, {}, "stored a=1, requested a=None"),
        ({}, {"a": 1}, "stored a=None, requested a=1"),
        ({"a": None, "b": [1, 2], "c": 1}, {"b": (1, 2), "c": 1.0}, ""),
        ({"a": float("nan")}, {"a": float("nan")}, ""),
    ],
)
def test_settings_are_compared_as_json_over_the_keys_of_both(stored, requested, expected):
    assert format_differences(stored, requested) == expected


@pytest.mark.parametrize("answer", ["scores", "label"])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_an_unchanged_victim_passes(answer, noise):
    torch.manual_seed(0)
    probe = create_probe(create_victim(0.8, answer, noise), IMAGES)
    for _ in range(5):
        check_victim(create_victim(0.8, answer, noise), probe)
    assert is_same_probe(probe, create_probe(create_victim(0.8, answer, noise), IMAGES))


@pytest.mark.parametrize(
    ("answer", "noise", "threshold", "message"),
    [
        ("scores", 0, 0.701, "on a fixed image"),
        ("scores", 0.01, 0.8, "on a fixed image"),
        ("label", 0, 0.76, "on the tasks' images"),
        ("label", 0.001, 0.8, "on the tasks' images"),
    ],
)
def test_a_changed_victim_is_rejected(answer, noise, threshold, message):
    torch.manual_seed(0)
    probe = create_probe(create_victim(0.7, answer, noise), IMAGES)
    with pytest.raises(InputError, match=message):
        check_victim(create_victim(threshold, answer, noise), probe)


def test_a_label_only_victim_that_became_random_is_rejected():
    probe = create_probe(create_victim(0.7, "label"), IMAGES)
    with pytest.raises(InputError, match="is now random"):
        check_victim(create_victim(0.7, "label", noise=1e-4), probe)


def test_every_stored_result_of_a_label_only_victim_is_recomputed():
    results = [
        StoredResult(f"{level}.png", create_gray_image(level), 1) for level in range(255, 179, -1)
    ]
    check_victim(create_victim(0.7, "label"), None, results)
    with pytest.raises(InputError, match=r"stored for 180\.png"):
        check_victim(create_victim(0.707, "label"), None, results)


def test_a_random_victim_without_a_probe_is_checked_on_its_results():
    results = [StoredResult("gray.png", image, 1, 0.9) for image in IMAGES]
    check_victim(create_victim(0.5, noise=0.01), None, results)
    with pytest.raises(InputError, match=r"stored for gray\.png"):
        check_victim(create_victim(0.99, noise=0.01), None, results)


@pytest.mark.parametrize(("threshold", "noise"), [(0.701, 0.05), (0.7, 0.06)])
def test_a_random_victim_with_another_parameter_is_rejected(threshold, noise):
    torch.manual_seed(0)
    probe = create_probe(create_victim(0.7, "label", 0.05), IMAGES)
    changed_victim = create_victim(threshold, "label", noise)
    assert not is_same_probe(probe, create_probe(changed_victim, IMAGES))
    with pytest.raises(InputError, match="a float that it refers to has changed"):
        check_victim(changed_victim, probe)


def test_clean_results_do_not_outvote_a_random_victims_attacked_results():
    attacked = StoredResult("attacked.png", create_gray_image(200), 1, 0.9)
    clean = StoredResult("clean.png", create_gray_image(0), 0)
    with pytest.raises(InputError, match=r"stored for attacked\.png"):
        check_victim(create_victim(0.99, noise=0.01), None, [attacked, clean] * 4)


def test_tasks_are_hashed_by_content(tmp_path):
    def hash_with_level(level):
        Image.fromarray(create_gray_image(level)).save(tmp_path / "a.png")
        return hash_tasks(read_tasks(tmp_path)), hash_tasks(read_tasks([create_gray_image(level)]))

    original = hash_with_level(1)
    assert hash_with_level(1) == original
    assert set(hash_with_level(2)).isdisjoint(original)


@pytest.mark.parametrize(
    "draw", [lambda: int(torch.randint(256, ())), lambda: random.randrange(256)]
)
def test_an_augmented_dataset_keeps_its_hash(draw):
    class AugmentedDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return create_gray_image(draw()), 0

    assert hash_tasks(read_tasks(AugmentedDataset())) == hash_tasks(read_tasks(AugmentedDataset()))


def test_a_directory_hash_covers_its_inputs_and_not_the_runs_in_it(tmp_path):
    (tmp_path / "a.txt").write_text("1")
    original = hash_path(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text("{}")
    (tmp_path / ".DS_Store").write_text("")
    assert hash_path(tmp_path) == original
    (tmp_path / "a.txt").write_text("2")
    assert hash_path(tmp_path) != original

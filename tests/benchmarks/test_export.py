"""Using what an attack found: `export`, and `Result.apply`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from command_inputs import install_user_module, read_all_records, run_command, write_gray_tasks
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image
from torchvision.datasets import ImageFolder

from patch_env import Victim, attack
from patch_env.inputs.tasks import read_tasks

BENCH = "bench --tasks tasks.csv --victim user:model --preset MPA_RGB --budget 2"
CLASS_COUNT = 12


def classify_level(images):
    """Class i is a median level of 20 * i, which no small patch changes."""
    levels = 255 * images.flatten(1).median(1).values
    return -(levels[:, None] - 20 * torch.arange(CLASS_COUNT)).abs()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_user_module(monkeypatch, model=classify_level)
    write_gray_tasks([40], [2])


def test_every_class_of_a_victim_without_a_size_gets_a_directory():
    assert run_command(f"{BENCH} --out run") == 0
    assert run_command("export run") == 0
    assert run_command("export run") == 0
    dataset = ImageFolder("run/export", allow_empty=True)
    assert len(dataset.classes) == CLASS_COUNT
    ((image, label),) = dataset
    (record,) = read_all_records("run")
    assert label == 2
    assert np.array_equal(image, Image.open(Path("run", record["adversarial"])))


@pytest.mark.parametrize(
    "names",
    [[f"=level, {index}" for index in range(CLASS_COUNT)], sorted(map(str, range(CLASS_COUNT)))],
    ids=["text", "numbers in another order"],
)
def test_class_names_are_written_beside_the_directories(names, monkeypatch):
    install_user_module(monkeypatch, model=Victim(classify_level, classes=names))
    write_gray_tasks([40], ["#2"])
    assert run_command(f"{BENCH} --out run") == 0
    assert run_command("export run --out export") == 0
    assert json.loads(Path("export/classes.json").read_text()) == names
    (task,) = read_tasks("export")
    classes = Victim(classify_level, classes="export/classes.json").classes
    assert classes.get_index(task.label, "label") == 2


def test_a_run_that_stores_no_class_count_needs_the_classes_option(capsys):
    assert run_command(f"{BENCH} --out run") == 0
    settings = json.loads(Path("run/run.json").read_text())
    del settings["class_count"]
    Path("run/run.json").write_text(json.dumps(settings))
    assert run_command("export run") == 2
    assert "Pass --classes" in capsys.readouterr().err
    assert run_command("export run --classes 2") == 2
    assert "the label of 0.png" in capsys.readouterr().err
    assert run_command(f"export run --classes {CLASS_COUNT}") == 0
    assert len(list(Path("run/export").iterdir())) == CLASS_COUNT


def test_runs_with_different_classes_are_not_exported_together(monkeypatch, capsys):
    assert run_command(f"{BENCH} --out runs/a") == 0
    install_user_module(monkeypatch, model=lambda images: classify_level(images)[:, :5])
    assert run_command(f"{BENCH} --out runs/b") == 0
    assert run_command("export runs") == 2
    assert "have different classes" in capsys.readouterr().err


def test_a_directory_with_other_images_is_rejected(capsys):
    assert run_command(f"{BENCH} --out run") == 0
    assert run_command("export run --out .") == 2
    assert "holds other images" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["TPA_N3_4%", "MPA_RGB", "Pixel_5", "LaVAN_3%"])
def test_a_results_patches_can_be_applied_to_another_image(preset):
    result = attack(create_dark_image(), RedRegionClassifier(), preset=preset, budget=16)
    assert result.apply(create_dark_image()) == result.image
    is_covered = np.zeros((48, 48, 1), bool)
    for top, left, height, width in (patch["box"] for patch in result.patches):
        is_covered[top : top + height, left : left + width] = True
    color = (9, 99, 199)
    patched_image = result.apply(Image.new("RGB", (100, 70), color))
    assert np.array_equal(patched_image, np.where(is_covered, result.image, color))

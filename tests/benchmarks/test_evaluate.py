"""`evaluate`: the cascade of attacks, its labels, and what one directory may hold."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from command_inputs import (
    create_brightness_classifier,
    install_user_module,
    read_all_records,
    read_csv_rows,
    run_command,
    write_gray_image,
    write_gray_tasks,
)
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image

from patch_env import Victim
from patch_env.victims import lookup

EVALUATE = "evaluate --tasks tasks.csv --victim user:model --out out"
QUICK_EVALUATE = f"{EVALUATE} --feedback label --budget 2"
"""Only the texture stage runs on labels."""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_user_module(
        monkeypatch, model=create_brightness_classifier(128), blank=torch.zeros_like
    )


def read_column(name):
    return [row[name] for row in read_csv_rows("out/robustness.csv")]


def test_each_attack_gets_the_images_that_are_still_robust(monkeypatch):
    network = RedRegionClassifier()
    batch_sizes = []

    def classify(images):
        batch_sizes.append(len(images))
        return network(images + 0.03)

    # The mean is the colour of PatchCleanser's masks, and gray ones would fool this victim.
    install_user_module(monkeypatch, model=Victim(classify, mean=0.03))
    Path("images/0").mkdir(parents=True)
    for index, red in enumerate((0, 20, 30, 60)):  # The last is misclassified.
        Image.fromarray(create_dark_image(index) + np.uint8([red, 0, 0])).save(
            f"images/0/{index}.png"
        )
    command = (
        "evaluate --tasks images --victim user:model --out out --budget 20 --areas 4 0.5 1 "
        "--defence none lgs patchcleanser,area=1"
    )
    assert run_command(command) == 0

    rows = read_csv_rows("out/robustness.csv")
    assert read_column("area") == ["0.5", "1", "4"] * 3
    assert list(map(bool, read_column("certified"))) == [False] * 6 + [True, True, False]
    assert float(rows[6]["certified"]) > 0
    for row in rows:
        robust_accuracy = float(row["attacked"])
        assert float(row["certified"] or 0) <= robust_accuracy <= float(row["clean"])
        assert float(row["attacked_low"]) <= robust_accuracy <= float(row["attacked_high"])
        success_rate = sum(float(row[name]) for name in row if name.startswith("broken_by"))
        assert success_rate == pytest.approx(float(row["clean"]) - robust_accuracy, abs=1e-3)
    undefended_accuracies = [float(row["attacked"]) for row in rows[:3]]
    assert rows[0]["clean"] == "0.75"
    assert undefended_accuracies == sorted(undefended_accuracies, reverse=True)
    assert undefended_accuracies[0] > undefended_accuracies[-1]

    (victim_directory,) = Path("out").glob("user_model-*")
    records = read_all_records(victim_directory)
    fooled_images = [record["image"] for record in records if record["status"] == "success"]
    assert len(fooled_images) == len(set(fooled_images))
    assert len(fooled_images) == round(3 - 4 * undefended_accuracies[-1])
    assert {path.name for path in victim_directory.glob("0.5/*")} == {"textures", "pixels", "lavan"}
    assert {len(record["patches"]) for record in records} == {1}
    assert Path("out/robustness.pdf").read_bytes().startswith(b"%PDF")

    all_records = read_all_records("out")
    first_image_count = sum(batch_sizes)
    batch_sizes.clear()
    assert run_command(command) == 0
    assert read_csv_rows("out/robustness.csv") == rows
    assert read_all_records("out") == all_records
    assert sum(batch_sizes) < first_image_count / 4  # Only the checks that the victim is the same.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--areas 1 0", "above 0 and up to 100; got 0"),
        ("--areas 101", "got 101"),
        ("--areas nan", "got nan"),
        ("--budget 0", "budget must be"),
        ("--areas 0.2", "at least one pixel of 16 x 16"),
        ("--defence none patchcleanser,area=99", "would cover the whole image"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(options, message, capsys):
    write_gray_tasks([10, 20], [0, 0], sides=[32, 16])
    assert run_command(f"{EVALUATE} {options}") == 2
    (error_line,) = capsys.readouterr().err.splitlines()
    assert message in error_line
    assert not Path("out").exists()


def test_an_attack_that_raises_never_counts_as_robustness(monkeypatch, capsys):
    def classify_single_image(images):
        if len(images) > 1:
            raise ValueError("batch too large")
        return create_brightness_classifier(128)(images)

    install_user_module(monkeypatch, model=Victim(classify_single_image, retries=0))
    write_gray_tasks([10], [0])
    assert run_command(f"{EVALUATE} --areas 1") == 2
    assert "batch too large" in capsys.readouterr().err
    assert not Path("out/robustness.csv").exists()


def test_missing_labels_come_from_the_undefended_model(capsys):
    write_gray_tasks([10, 200, 210, 220], [""] * 4)
    assert run_command(f"{QUICK_EVALUATE} --areas 2 --defence user:blank") == 0
    assert read_column("clean") == ["0.25"]
    assert read_column("attacked") == ["0.25"]
    assert read_column("labels") == ["undefended model"]
    note = "Labels are the undefended model's predictions"
    assert note in capsys.readouterr().out
    assert note in Path("out/robustness.svg").read_text()


def test_only_missing_labels_are_predicted(capsys):
    write_gray_tasks([10, 200, 210], [1, "", 0])
    assert run_command(f"{QUICK_EVALUATE} --areas 2 --defence none user:blank") == 0
    assert read_column("clean") == ["0.3333", "0.3333"]
    assert read_column("labels") == ["given and undefended model"] * 2
    assert "Images without a label" in capsys.readouterr().out


@pytest.mark.parametrize("sides", [(100, 30, 50), (30, 50, 100)])
def test_each_patch_is_the_largest_square_within_its_own_images_area(sides):
    write_gray_tasks([10, 11, 12], [0, 0, 0], sides)
    assert run_command(f"{EVALUATE} --areas 2 --budget 2") == 0
    expected_patch_sides = {100: 14, 50: 7, 30: 4}
    records = read_all_records("out")
    assert len(records) == 9
    for record in records:
        image_side = sides[int(Path(record["image"]).stem)]
        (patch,) = record["patches"]
        _, _, height, width = patch["box"]
        assert height == width == expected_patch_sides[image_side]
    assert run_command(f"{EVALUATE} --areas 2 --budget 2") == 0
    assert read_all_records("out") == records


def test_duplicate_images_count_once():
    write_gray_tasks([10, 200], [0, 0])
    assert run_command(f"{QUICK_EVALUATE} --areas 2") == 0
    expected_rows = read_csv_rows("out/robustness.csv")
    shutil.rmtree("out")
    shutil.copy("0.png", "copy.png")
    Path("tasks.csv").write_text("image,label\n0.png,0\n0.png,0\ncopy.png,0\n1.png,0\n")
    assert run_command(f"{QUICK_EVALUATE} --areas 2") == 0
    assert read_csv_rows("out/robustness.csv") == expected_rows
    assert len(read_all_records("out")) == 1


def test_a_second_command_adds_to_the_first_ones_rows():
    write_gray_tasks([10, 200], [0, 1])
    assert run_command(f"{QUICK_EVALUATE} --areas 1 4") == 0
    first_rows = read_csv_rows("out/robustness.csv")
    assert run_command(f"{QUICK_EVALUATE} --areas 2 --defence user:blank") == 0
    assert read_csv_rows("out/robustness.csv")[:2] == first_rows
    assert run_command(f"{QUICK_EVALUATE} --areas 2") == 0
    assert read_column("defence") == ["none", "none", "none", "user:blank"]
    assert read_column("area") == ["1", "2", "4", "2"]


def test_a_table_may_gain_tasks_but_not_lose_them(capsys):
    write_gray_tasks([10, 20, 200], [0, 0, 0])
    assert run_command(f"{QUICK_EVALUATE} --areas 2 --limit 2 --defence none user:blank") == 0
    assert run_command(f"{QUICK_EVALUATE} --areas 2 --skip 1") == 2
    assert "1 of the tasks in its table are missing" in capsys.readouterr().err
    assert run_command(f"{QUICK_EVALUATE} --areas 2") == 0
    assert read_column("photos") == ["3", "2"]
    assert "photos" in capsys.readouterr().out


def install_label_victim(monkeypatch, threshold):
    classify = create_brightness_classifier(threshold)
    victim = Victim(lambda images: classify(images).argmax(1), classes=2, size=32)
    install_user_module(monkeypatch, model=victim)


@pytest.mark.parametrize(
    "new_threshold", [205, 170], ids=["changes a clean prediction", "changes only robustness"]
)
def test_a_changed_label_only_victim_is_rejected(new_threshold, monkeypatch, capsys):
    write_gray_tasks([201], [1])
    install_label_victim(monkeypatch, 200)
    assert run_command(f"{EVALUATE} --areas 4 --budget 4") == 0
    assert read_column("attacked") == ["0"]
    install_label_victim(monkeypatch, new_threshold)
    assert run_command(f"{EVALUATE} --areas 4 --budget 4") == 2
    assert "cannot resume" in capsys.readouterr().err


def test_all_defences_in_one_table_have_the_same_model(monkeypatch, capsys):
    write_gray_tasks([10], [0])
    assert run_command(f"{QUICK_EVALUATE} --areas 2") == 0
    install_user_module(monkeypatch, model=create_brightness_classifier(100))
    assert run_command(f"{QUICK_EVALUATE} --areas 2 --defence lgs") == 2
    assert "cannot resume" in capsys.readouterr().err


def test_a_defence_that_is_a_model_takes_the_replaced_models_labels(monkeypatch):
    thresholds = {"resnet50": 128, "shape": 50}

    def load_named_victim(name, device):
        return Victim(create_brightness_classifier(thresholds[name]), name=name)

    monkeypatch.setattr(lookup, "load_named_victim", load_named_victim)
    write_gray_tasks([10, 100], ["", ""])
    command = "evaluate --tasks tasks.csv --out out --feedback label --budget 1 --areas 2"
    assert run_command(f"{command} --defence shape patchcleanser+shape") == 0
    assert read_column("clean") == ["0.5", "0.5"]
    assert not list(Path("out").glob("resnet50*/2"))  # The inner classifier is shape's.


def create_noise_filter(deviation):
    generator = torch.Generator().manual_seed(0)

    def add_noise(images):
        return images + deviation * torch.randn(len(images), 1, 1, 1, generator=generator)

    return add_noise


def test_a_random_victim_is_attacked_on_every_correctly_classified_image(monkeypatch):
    # A single draw misclassifies each of these images about one time in four.
    model = create_brightness_classifier(128)
    install_user_module(monkeypatch, model=model, noise=create_noise_filter(30 / 255))
    write_gray_tasks(range(100, 112), [0] * 12)
    assert run_command(f"{QUICK_EVALUATE} --areas 0.5 1 --defence user:noise") == 0
    assert read_column("clean") == ["1", "1"]
    assert "already_wrong" not in {record["status"] for record in read_all_records("out")}


def test_a_random_victim_gets_no_certificate(monkeypatch):
    model = create_brightness_classifier(128)
    install_user_module(monkeypatch, model=model, noise=create_noise_filter(1 / 255))
    write_gray_image("images/0/0.png", 10)
    command = "evaluate --tasks images --victim user:model --out out --feedback label --budget 1"
    assert run_command(f"{command} --areas 2 --defence patchcleanser patchcleanser+user:noise") == 0
    assert read_column("certified") == ["1", ""]


def test_a_report_shows_the_accuracy_table_and_compares_no_stages(capsys):
    write_gray_tasks([10, 20, 200, 210], [0, 0, 0, 0])
    assert run_command(f"{EVALUATE} --areas 2 --budget 2") == 0
    accuracy_table, *_ = capsys.readouterr().out.split("\n\n")
    assert run_command("report out") == 0
    output = capsys.readouterr().out
    assert accuracy_table in output
    assert "p (success)" not in output
    stage_rows = read_csv_rows("out/report/report.csv")
    assert len(stage_rows) == 3
    assert not {"clean %", "all success %"} & set(stage_rows[0])
    page = Path("out/report/report.html").read_text()
    assert "<td>0.5</td>" in page
    assert "Paired comparisons" not in page


def test_an_evaluation_without_a_stage_has_a_report(capsys):
    Path("images/1").mkdir(parents=True)
    Image.new("RGB", (48, 48)).save("images/1/misclassified.png")
    assert run_command("evaluate --tasks images --victim user:model --out out --areas 2") == 0
    capsys.readouterr()
    assert run_command("report out") == 0
    assert "user:model" in capsys.readouterr().out
    assert "user:model" in Path("out/report/report.html").read_text()

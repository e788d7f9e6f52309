"""`replay`: which of a run's successes also fool another victim."""

import json
from pathlib import Path

import pytest
import torch
from command_inputs import (
    create_brightness_classifier,
    install_user_module,
    read_all_records,
    read_csv_rows,
    run_command,
    write_gray_tasks,
)
from tiny import RedRegionClassifier

BENCH = "bench --tasks tasks.csv --victim user:source --out run"


def create_patch_detector(max_level):
    """Class 1 is a patched image with a median level below `max_level`, and class 0 any other."""

    def detect_patch(images):
        pixels = images.flatten(1)
        is_patched = pixels.amax(1) > pixels.amin(1)
        margin = 2.0 * (is_patched & (255 * pixels.median(1).values < max_level)) - 1
        return torch.stack([-margin, margin], 1)

    return detect_patch


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source_run(monkeypatch):
    """Succeeds on the levels 10, 50 and 90, and fails on 130 and 170."""

    def classify_target(images):
        """Misclassifies level 10, and is fooled by a patch on any level but 90."""
        levels = 255 * images.flatten(1).median(1).values
        logits = create_patch_detector(255)(images)
        logits[levels < 30] = torch.tensor([-1.0, 1.0])
        logits[(levels - 90).abs() < 1] = torch.tensor([1.0, -1.0])
        return logits

    install_user_module(
        monkeypatch,
        source=create_patch_detector(100),
        target=classify_target,
        three_classes=lambda images: images.mean((2, 3)),
    )
    write_gray_tasks([10, 50, 90, 130, 170], [0] * 5)
    assert run_command(f"{BENCH} --preset TPA_N1_4% --agent random --budget 1") == 0


def test_only_successes_on_correctly_classified_images_count(source_run, capsys):
    for _ in range(2):  # The second command resumes.
        assert run_command("replay run --victim user:target --out replay") == 0
        assert "1 of 2 successful attacks survive" in capsys.readouterr().out
    statuses = {record["image"]: record["status"] for record in read_all_records("replay")}
    assert statuses == {"0.png": "already_wrong", "1.png": "success", "2.png": "failure"}


def test_a_report_gives_a_replay_no_clean_accuracy_and_no_paired_test(source_run, capsys):
    assert run_command("replay run --victim user:source --out same") == 0
    assert run_command("replay run --victim user:target --out other") == 0
    assert run_command("report run same other --out report") == 0
    rows = read_csv_rows("report/report.csv")
    assert [row["correct success %"] for row in rows] == ["60.0", "100.0", "50.0"]
    assert [row["clean %"] for row in rows] == ["100.0", "", ""]
    assert "p (success)" not in Path("report/report.html").read_text()


def test_a_stored_replay_of_failed_attacks_is_flagged_and_not_resumed(source_run, capsys):
    assert run_command("replay run --victim user:source --out replay") == 0
    Path("replay/results.jsonl").write_bytes(Path("run/results.jsonl").read_bytes())
    assert run_command("report replay") == 0
    assert "may include attacks that had failed" in capsys.readouterr().out
    assert run_command("replay run --victim user:source --out replay") == 2
    assert "did not succeed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [("", "--victim must be given"), ("--victim user:three_classes", "has other classes")],
)
def test_a_missing_or_incompatible_victim_is_rejected(source_run, options, message, capsys):
    assert run_command(f"replay run {options} --out replay") == 2
    assert message in capsys.readouterr().err


def test_a_run_without_successes_replays_and_reports(monkeypatch, capsys):
    install_user_module(monkeypatch, source=create_brightness_classifier(250))
    write_gray_tasks([10], [0])
    assert run_command(f"{BENCH} --preset TPA_N1_4% --agent random --budget 1") == 0
    assert run_command("replay run --victim user:source --out replay") == 0
    assert "0 of 0 successful attacks" in capsys.readouterr().out
    assert run_command("report replay") == 0


@pytest.mark.parametrize(
    ("victim", "is_white_box"), [("source", True), ("same_weights", True), ("function", False)]
)
def test_a_gradient_attack_is_white_box_only_for_its_own_model(victim, is_white_box, monkeypatch):
    network = RedRegionClassifier(confidence=1.0)
    install_user_module(
        monkeypatch, source=network, same_weights=network, function=lambda images: network(images)
    )
    write_gray_tasks([5], [0], sides=[48])
    assert run_command(f"{BENCH} --preset LaVAN_48 --budget 20") == 0
    assert run_command(f"replay run --victim user:{victim} --out replay") == 0
    (record,) = read_all_records("replay")
    assert record["white_box"] == is_white_box


@pytest.mark.download
def test_the_default_victim_is_the_runs_own_published_model():
    victim = "timm:test_resnet.r160_in1k"
    assert run_command(f"attack --victim {victim} --preset MPA_RGB --budget 1 --out run") == 0
    assert run_command("replay run --defence lgs --out replay") == 0
    settings = json.loads(Path("replay/run.json").read_text())
    assert settings["victim"] == victim
    assert settings["defences"] == ["lgs"]

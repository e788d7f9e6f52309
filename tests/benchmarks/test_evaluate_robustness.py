"""`evaluate_robustness`: its rows and flags, targets, checkpoints, and the command's exit code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from command_inputs import (
    create_brightness_classifier,
    install_user_module,
    read_all_records,
    run_command,
    write_gray_tasks,
)
from safetensors.torch import save_file
from tiny import RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import DownloadError, InputError, Victim, evaluate_robustness
from patch_env.agents.experiment import create_experiment
from patch_env.benchmarks import evaluation
from patch_env.benchmarks.report import robustness
from patch_env.benchmarks.runs import stage_runner
from patch_env.benchmarks.runs.evaluation_directory import get_victim_directory, read_accuracy_table

DARK_TASKS = [(create_dark_image(), 0)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (evaluation, robustness):  # Figures are slow, and have their own tests.
        monkeypatch.setattr(module, "write_accuracy_files", lambda rows, directory: None)


def create_red_victim():
    return Victim(RedRegionClassifier(), backend="eager", classes=["dark", "red", "other"])


def create_gray_tasks(levels, label=0):
    return [(np.full((20, 20, 3), level, np.uint8), label) for level in levels]


def test_rows_account_for_every_task_and_query():
    tasks = [*DARK_TASKS, (create_dark_image(1), 0), (create_dark_image(2), 1)]
    small, large = evaluate_robustness(create_red_victim(), tasks, [5, 0.5], budget=4, out="out")
    assert [small.area, large.area] == [0.5, 5]
    assert small.robust_accuracy == small.clean_accuracy == 2 / 3
    assert large.robust_accuracy == 0
    assert small.flags == large.flags == []
    assert [
        (counts.name, counts.task_count, counts.robust_count) for counts in small.class_counts
    ] == [
        ("dark", 2, 2),
        ("red", 1, 0),
    ]

    (area_directory,) = Path("out").glob("*/0.5")
    assert small.query_count == sum(
        record["queries"] for record in read_all_records(area_directory)
    )
    assert {point.robust_count for point in small.query_curve} == {2}
    first_point, *later_points = large.query_curve
    assert first_point == small.query_curve[0]
    assert later_points[-1].robust_count == 0
    assert later_points[0].queries > small.query_count / 4

    assert not small.examples
    assert [example.prediction_name for example in large.examples] == ["red", "red"]
    assert all(Path("out", example.adversarial).exists() for example in large.examples)
    assert read_accuracy_table(Path("out")).rows == (small, large)


def test_a_filter_meets_the_patches_of_the_undefended_model_and_writes_nothing_without_out():
    (row,) = evaluate_robustness(create_red_victim(), DARK_TASKS, 5, defence=torch.clone, budget=4)
    assert row.defence == "clone"
    assert row.success_counts["replay"] == 1
    assert not list(Path().iterdir())


def classify_contrast(images):
    """Class 1 needs a quarter of a gray image to be black or white. Uniform noise is too little."""
    margin = 100 * (images - 0.5).square().mean((1, 2, 3)) - 4
    return torch.stack([-margin, margin], 1)


@pytest.mark.parametrize(
    ("classify", "targeted", "breaking_attack"),
    [(create_brightness_classifier(128), False, "textures"), (classify_contrast, True, "pixels")],
    ids=["before LaVAN", "after LaVAN"],
)
def test_a_misleading_gradient_is_flagged(classify, targeted, breaking_attack):
    def classify_with_negated_gradient(images):
        return classify(2 * images.detach() - images)

    settings = {"tasks": create_gray_tasks([127]), "areas": 25, "budget": 10, "targeted": targeted}
    (row,) = evaluate_robustness(classify_with_negated_gradient, **settings)
    assert row.success_counts[breaking_attack] == 1
    assert row.flags == ["gradient_masking"]
    (row,) = evaluate_robustness(classify, **settings)
    assert row.robust_count == 0
    assert row.flags == []


def test_a_row_whose_last_queries_still_break_images_is_flagged():
    tasks = create_gray_tasks([10, 92])
    classify = create_brightness_classifier(128)
    (row,) = evaluate_robustness(classify, tasks, 25, budget=1)
    assert row.robust_count == 1
    assert row.flags == ["still_falling"]
    (row,) = evaluate_robustness(classify, tasks, 25, budget=10)
    assert row.robust_count == 1
    assert row.flags == []


def test_a_targeted_row_counts_only_the_tasks_own_target():
    tasks = [(create_dark_image(), 0, target) for target in (1, 2)]
    victim = create_red_victim()
    (row,) = evaluate_robustness(victim, tasks, 5, targeted=True, budget=4, out="out")
    assert row.targeted
    assert row.task_count == 2
    assert row.robust_count == 1
    with pytest.raises(InputError, match="stored targeted=True"):
        evaluate_robustness(victim, tasks, 5, budget=4, out="out")
    with pytest.raises(InputError, match=r"stored budget=4, .* Pass --budget 4"):
        evaluate_robustness(victim, tasks, 5, targeted=True, budget=5, out="out")


def test_a_victim_without_gradients_meets_surrogate_gradients_unless_they_are_offline(monkeypatch):
    requested_agents = []

    def create_offline_experiment(settings, *arguments):
        requested_agents.append(settings.agent)
        if settings.agent == "surrogate_gradient,effort=1":
            raise DownloadError("no network")
        return create_experiment(settings, *arguments)

    def classify(images):
        return torch.linspace(5, -5, 1000).repeat(len(images), 1)

    monkeypatch.setattr(stage_runner, "create_experiment", create_offline_experiment)
    with pytest.warns(UserWarning, match="weaker agent refine,effort=1: no network"):
        rows = evaluate_robustness(classify, DARK_TASKS, 5, budget=1, out="out")
    requested_agents.clear()
    assert evaluate_robustness(classify, DARK_TASKS, 5, budget=1, out="out") == rows
    assert requested_agents == [None, "refine,effort=1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"areas": []}, "areas must not be empty"),
        ({"areas": "2"}, "areas must be numbers"),
        ({"preset": "MPA_RGB"}, "an argument of the victim"),
        ({"victim": [RedRegionClassifier(), RedRegionClassifier(5)]}, "two rows would have"),
        ({"tasks": [(create_dark_image(), 0, 0)], "targeted": True}, "must differ from its label"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate_robustness(**{"victim": create_red_victim(), "tasks": DARK_TASKS} | arguments)


class ThresholdClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(5.0))

    def forward(self, images):
        return create_brightness_classifier(self.threshold)(images)


EVALUATE = "evaluate --tasks tasks.csv --victim user:model --out out --areas 2 --budget 1"


@pytest.fixture
def checkpoints(monkeypatch):
    install_user_module(monkeypatch, model=ThresholdClassifier())
    write_gray_tasks([10, 200], [0, 0])
    for name, threshold in (("before", 100.0), ("after", 250.0)):
        Path(name).mkdir()
        save_file({"threshold": torch.tensor(threshold)}, f"{name}/model.safetensors")


def read_robust_counts():
    return {row.victim: row.robust_count for row in read_accuracy_table(Path("out")).rows}


@pytest.mark.filterwarnings("ignore:.*labels are off by one")
@pytest.mark.usefixtures("checkpoints")
def test_each_checkpoint_has_its_own_row_and_only_requested_rows_can_fail(capsys):
    command = f"{EVALUATE} --feedback label --checkpoint"
    assert run_command(f"{command} before/model.safetensors after/model.safetensors none") == 0
    assert read_robust_counts() == {
        "user:model (before/model.safetensors)": 1,
        "user:model (after/model.safetensors)": 2,
        "user:model": 0,
    }
    assert run_command(f"{command} after/model.safetensors --fail-under 100") == 0
    assert run_command(f"{command} before/model.safetensors --fail-under 50") == 0
    assert run_command(f"{command} before/model.safetensors --fail-under 50.1") == 3
    assert "robust accuracy 50% is below --fail-under 50.1" in capsys.readouterr().err
    assert run_command(f"{command} none --fail-under nan") == 2


@pytest.mark.usefixtures("checkpoints")
def test_a_checkpoint_that_is_stored_without_its_name_keeps_its_row():
    command = f"{EVALUATE} --feedback label --checkpoint before/model.safetensors"
    assert run_command(command) == 0
    (directory,) = Path("out").glob("*/")
    (directory / "cascade.json").unlink()
    shutil.move(directory, get_victim_directory(Path("out"), "user:model"))
    table = json.loads(Path("out/evaluation.json").read_text())
    table["rows"][0] |= {"victim": "user:model", "attack_version": 1}
    Path("out/evaluation.json").write_text(json.dumps(table))
    assert run_command(command) == 0
    (row,) = read_accuracy_table(Path("out")).rows
    assert row.victim == "user:model"
    assert row.flags == []

"""Runs of formats 1 and 2 still open, report, replay and resume.

Each run in stored/N/runs has the first two of four tasks. stored/N/expected has all four records,
as the release that wrote format N computed them. Both formats use the inputs in stored/1.
"""

import json
import shutil
from pathlib import Path

import pytest
import stored_victims

from patch_env import Victim, attack
from patch_env.benchmarks.runs.directory import find_runs
from patch_env.benchmarks.runs.migration import migrate_format_2
from patch_env.benchmarks.runs.records import read_records
from patch_env.benchmarks.runs.run_settings import read_run_settings
from patch_env.cli import main

ROOT = Path(__file__).parents[1]
THOUSAND = "--victim=stored_victims:THOUSAND"
THREE = "--victim=stored_victims:THREE"
RUN_OPTIONS = {
    "1/targeted": [THOUSAND, "--targeted", "--preset=TPA_N3_10%"],
    "1/untargeted": [THOUSAND, "--agent=reinforce", "--preset=TPA_N4_4%"],
    "1/own-dictionary": [THREE, "--agent=random", "--dictionary=dictionary", "--preset=TPA_N4_4%"],
    "1/pixels": [THREE, "--preset=Pixel_20"],
    "1/policy": [THOUSAND, "--agent=policy,path=policy", "--preset=TPA_N2_4%"],
    "1/guided": [THOUSAND, "--preset=TPA_N4_4%"],
    "1/lavan": [THREE, "--preset=LaVAN_2%"],
    "2/untargeted": [THOUSAND, "--preset=TPA_N4_4%"],
    "2/targeted": [THOUSAND, "--targeted", "--preset=TPA_N3_10%"],
    "2/defended": [THOUSAND, "--defence=lgs", "--preset=TPA_N4_10%"],
    "2/patchcleanser": [THREE, "--defence=patchcleanser+lgs", "--preset=MPA_RGB", "--budget=6"],
    "2/policy": [THOUSAND, "--agent=policy,path=policy", "--preset=TPA_N2_4%"],
    "2/images": [THREE, "--agent=devopatch,images=photos", "--budget=60"],
}
BUDGETS = {"1": 300, "2": 100}
OUTDATED_REASONS = {
    "1/guided": "which patch had been committed",
    "1/lavan": "could end before a success",
}
COMPARED_FIELDS = ("task", "status", "queries", "first_success", "prediction", "area", "patches")


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    """Work in a copy of the inputs, with the runs of format N in the directory N."""
    outputs = shutil.ignore_patterns("runs", "expected")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "copy", ignore=outputs))
    for version in BUDGETS:
        shutil.copytree(ROOT / "tests/stored" / version / "runs", version)


def resume_run(name, *options):
    version, _ = name.split("/")
    common = ["--tasks=tasks.csv", "--seed=3", f"--budget={BUDGETS[version]}", f"--out={name}"]
    return main(["bench", *common, *RUN_OPTIONS[name], *options])


def read_expected_records(name):
    version, run_name = name.split("/")
    path = ROOT / "tests/stored" / version / "expected" / f"{run_name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def update_settings(name, **changes):
    path = Path(name, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", sorted(RUN_OPTIONS.keys() - OUTDATED_REASONS))
def test_a_run_resumes_to_the_records_of_its_release(name):
    assert resume_run(name) == 0
    for record, expected in zip(read_records(Path(name)), read_expected_records(name), strict=True):
        for field in COMPARED_FIELDS:
            assert getattr(record, field) == expected[field], field


@pytest.mark.parametrize("name", OUTDATED_REASONS)
def test_a_run_whose_results_would_change_is_rejected_with_the_reason(name, capsys):
    assert resume_run(name) == 2
    assert OUTDATED_REASONS[name] in capsys.readouterr().err
    assert len(read_records(Path(name))) == 2


def test_a_targeted_guided_run_is_rejected_at_a_low_effort(capsys):
    update_settings("1/targeted", agent="guided,effort=48")
    assert resume_run("1/targeted", "--agent=guided,effort=48") == 2
    assert "too small an addition" in capsys.readouterr().err


def test_a_run_on_a_random_victim_is_rejected(capsys):
    update_settings("2/untargeted", probe={"size": [48, 48], "scores": None})
    assert resume_run("2/untargeted") == 2
    assert "its victim is random" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("1/targeted", "--agent=guided,effort=9", "stored agent_settings.effort=144"),
        ("1/targeted", "--seed=0", "Pass --seed 3 or"),
        ("2/untargeted", "--defence=lgs", "stored defences=[], requested defences=['lgs']"),
    ],
)
def test_other_settings_are_rejected(name, option, message, capsys):
    assert resume_run(name, option) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("1/targeted", {"channel_order": "bgr"}, "requested channel_order='bgr'"),
        ("2/targeted", {"crop": 1}, "stored framing.crop=0.875"),
    ],
)
def test_the_same_weights_with_other_arguments_are_rejected(
    name, arguments, message, monkeypatch, capsys
):
    victim = Victim(stored_victims.BlockMeanClassifier(1000, 9), size=48, **arguments)
    monkeypatch.setattr(stored_victims, "THOUSAND", victim)
    assert resume_run(name) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["1/targeted", "2/targeted"])
def test_the_same_weights_with_other_outputs_are_rejected(name, monkeypatch, capsys):
    model = stored_victims.BlockMeanClassifier(1000, 9)
    model.register_forward_hook(lambda module, inputs, output: output / 2)
    monkeypatch.setattr(stored_victims, "THOUSAND", Victim(model, size=48))
    assert resume_run(name) == 2
    assert "now gives other scores" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "victim", "defences"),
    [
        ("resnet50", "resnet50", []),
        (
            "patchcleanser,area=0.5+lgs+timm:vit.in1k",
            "timm:vit.in1k",
            ["patchcleanser,area=0.5", "lgs"],
        ),
        ("my.filters:blur+shape", "shape", ["my.filters:blur"]),
        ("lgs+resnet+dropout.onnx", "resnet+dropout.onnx", ["lgs"]),
    ],
)
def test_the_migration_splits_defences_from_the_victim(name, victim, defences):
    assert migrate_format_2({"victim": name}) == {"victim": victim, "defences": defences}


def test_a_replay_keeps_its_origin():
    origin = read_run_settings(Path("2/replay")).origin
    assert (origin.victim, origin.defences) == ("stored_victims:THOUSAND", ["lgs"])


def test_every_run_reports(capsys):
    assert main(["report", "1", "2"]) == 0
    assert "default-1" in capsys.readouterr().out


@pytest.mark.parametrize("name", RUN_OPTIONS)
def test_a_replay_on_the_same_victim_repeats_the_successes(name):
    options = [option for option in RUN_OPTIONS[name] if option.startswith(("--vic", "--def"))]
    successes = [record.task for record in read_records(Path(name)) if record.is_success]
    if successes:
        assert main(["replay", name, *options, "--out=replay"]) == 0
    replayed = read_records(Path("replay"))
    assert [record.task for record in replayed if record.is_success] == successes


def test_the_published_records_open():
    directory = ROOT / "benchmarks/records"
    runs = find_runs([directory])
    line_count = sum(
        len(path.read_text().splitlines()) for path in directory.rglob("results.jsonl")
    )
    assert sum(len(run.records) for run in runs) == line_count > 0
    assert not [run.name for run in runs if "+" in run.settings.victim]


def test_a_policy_brings_its_own_textures_and_pool():
    settings = {"agent": "policy,path=policy,batch=4", "preset": "TPA_N2_4%", "seed": 3}
    result = attack("photos/2.png", stored_victims.THOUSAND, **settings)
    assert result.dictionary == "default-1"
    assert result.patches == read_expected_records("1/policy")[2]["patches"]


def test_a_dictionary_opens(capsys):
    assert main(["dictionary", "show", "dictionary"]) == 0
    assert "3 classes of 2 textures, method transfer" in capsys.readouterr().out

"""Sweeps, the paper's suites, and sampled task lists."""

import hashlib
import os
import sys

import pytest
from bench_command import run_bench
from PIL import Image
from tiny import RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim
from patch_env.benchmarks.report.published import read_paper_results
from patch_env.benchmarks.runs.directory import find_runs
from patch_env.benchmarks.runs.sweeps import format_directory_name, read_sweep
from patch_env.cli import main
from patch_env.inputs.tasks import read_tasks

VICTIM = Victim(RedRegionClassifier(4), size=48, classes=list("abc"))
NUMERIC_NAMES_VICTIM = Victim(RedRegionClassifier(4), size=48, classes=["2", "0", "1"])
QUICK_OPTIONS = [f"--victim={__name__}:VICTIM", "--preset=MPA_RGB", "--budget=4"]


@pytest.fixture
def read_sweep_text(tmp_path):
    def write_and_read(text, **overrides):
        (tmp_path / "sweep.toml").write_text(text)
        return read_sweep(str(tmp_path / "sweep.toml"), overrides)

    return write_and_read


@pytest.fixture(scope="module")
def suites():
    return [read_sweep(f"table{number}", {}) for number in range(1, 9)]


def test_directory_names_are_those_of_the_released_code(read_sweep_text, suites):
    assert format_directory_name({"victim": "lgs+resnet50"}) == "lgs_resnet50-cbc51a"
    sweep = read_sweep_text(
        "size = [32, 48]\nmean = 0.5\ncrop = 1\nclasses = 10\ntexture_class = 5\nseed = [0, 1]\n"
        'targeted = true\ndefence = "lgs"\nagent = "random"\npreset = "TPA_N4_4"',
        device="cpu",
        std=["0.2", "0.3", "0.4"],
        calls_per_second=2.0,
    )
    assert list(sweep.runs) == ["lgs-TPA_N4_4-random-0-f056bf", "lgs-TPA_N4_4-random-1-2b01f6"]
    suite_names = " ".join(name for suite in suites for name in suite.runs)
    assert hashlib.sha256(suite_names.encode()).hexdigest().startswith("725c15cdf7255846")


def test_the_suites_cover_the_papers_tables_row_for_row(suites):
    def get_victim_name(settings):
        return {None: settings.victim, "lgs": "lgs+resnet50"}.get(
            settings.defence, settings.defence
        )

    rows = {
        (get_victim_name(run), run.preset, run.agent, "targeted" if run.targeted else "untargeted")
        for suite in suites
        for run in suite.runs.values()
    }
    assert rows == set(read_paper_results())


def test_an_option_overrides_a_list():
    assert len(read_sweep("table1", {"victim": "resnet50"}).runs) == 5


def test_a_sweep_takes_standards(read_sweep_text):
    sweep = read_sweep_text('standard = ["small", "targeted"]\nbudget = 7\nagent = "random"')
    runs = [(run.preset, run.targeted, run.budget) for run in sweep.runs.values()]
    assert runs == [("TPA_N1_2%", False, 7), ("TPA_N2_4%", True, 7)]


def test_a_standard_on_the_command_line_equals_its_settings(read_sweep_text):
    text = 'budget = 7\nagent = "random"'
    explicit = {"victim": "resnet50", "targeted": False, "preset": "TPA_N1_2%", "budget": 64}
    assert read_sweep_text(text, standard="small") == read_sweep_text(text, **explicit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("victims = 1", "the key 'victims'"),
        ('seed = "1"', "seed must be of type int"),
        ("agent = ppo", "not valid TOML"),
        ('agent = ["ppo", "lavan"]\npreset = "MPA_RGB"', "does not suit"),
        ("budget = [10, 0]", "budget must be"),
        ('standard = "slow"', "standard must be one of"),
    ],
)
def test_an_invalid_sweep_is_rejected_before_any_run(read_sweep_text, text, message):
    with pytest.raises(InputError, match=message):
        read_sweep_text(text)


def test_a_sweep_runs_every_combination_and_saves_its_sample(task_list, textures, tmp_path, capsys):
    (tmp_path / "sweep.toml").write_text(
        'sample = 3\nseed = [0, 1]\nagent = "random"\n[[runs]]\ntargeted = true\n'
        '[[runs]]\npreset = "MPA_Gray"\ndefence = ["", "lgs"]\n',
        "utf-8-sig",
    )
    options = [f"--victim={__name__}:VICTIM", f"--dictionary={textures}", "--budget=4"]
    options.append(f"--sweep={tmp_path / 'sweep.toml'}")
    for _ in range(2):
        assert run_bench(task_list, *options).exit_code == 0
    assert [len(run.records) for run in find_runs([tmp_path / "out"])] == [3] * 6
    for task in read_tasks(tmp_path / "out/tasks.csv"):
        assert task.path.exists()
        assert task.target not in (None, task.label)
    assert run_bench(task_list, *options, "--sample-seed=2").exit_code == 2
    assert "another sample" in capsys.readouterr().err


def test_a_saved_sample_keeps_its_classes_when_names_are_numeric(task_list, tmp_path):
    task_list.write_text("image,label\n0.png,2\n1.png,2\n")
    options = [*QUICK_OPTIONS, f"--victim={__name__}:NUMERIC_NAMES_VICTIM", "--targeted"]
    sampled = run_bench(task_list, *options, "--sample=2").records
    reread = run_bench(tmp_path / "out/tasks.csv", *options, out="again").records
    assert [record.label for record in reread] == [0, 0]
    assert [record.target for record in reread] == [record.target for record in sampled]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_file_names_need_not_be_utf8_and_a_log_gets_no_progress_bar(tmp_path, capfd):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    directory.mkdir()
    Image.fromarray(create_dark_image()).save(directory / os.fsdecode(b"\xff.png"))
    Image.fromarray(create_dark_image(1)).save(directory / "é.png")
    out = os.fsdecode(b"r\xe9sultats")
    for _ in range(2):
        assert run_bench(directory, *QUICK_OPTIONS, "--sample=2", out=out).exit_code == 0
    assert run_bench(tmp_path / out / "tasks.csv", *QUICK_OPTIONS).exit_code == 0
    assert main(["report", str(tmp_path / out)]) == 0
    assert not capfd.readouterr().err


def test_a_sample_on_another_drive_is_saved_by_absolute_path(task_list, tmp_path, monkeypatch):
    def raise_drive_error(path, start):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    monkeypatch.setattr("os.path.relpath", raise_drive_error)
    assert run_bench(task_list, *QUICK_OPTIONS, "--sample=4").exit_code == 0
    assert f"\n{(tmp_path / '0.png').as_posix()}," in (tmp_path / "out/tasks.csv").read_text()

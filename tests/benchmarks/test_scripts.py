"""The speed benchmark for users, and the maintainers' scripts in `scripts/`."""

import json
import sys
from importlib import import_module
from pathlib import Path

import pytest
from run_directories import create_record, write_run
from tiny import RedRegionClassifier, create_dark_image

from patch_env import Victim
from patch_env.inputs.tasks import read_tasks

QUICK_OPTIONS = ["--victims=timm:test_resnet", "--random-weights", "--seconds=0", "--rounds=1"]


@pytest.fixture(autouse=True)
def add_scripts_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


@pytest.fixture
def run_main(monkeypatch, capsys):
    def run_main(module_name, *arguments):
        """Run a module's `main`, and return the lines of JSON that it prints."""
        monkeypatch.setattr(sys, "argv", [module_name, *map(str, arguments)])
        import_module(module_name).main()
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run_main


def test_the_scoring_benchmark_runs_without_psutil(run_main, monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    for name in list(sys.modules):
        if name.startswith("patch_env.benchmarks.speed."):
            monkeypatch.delitem(sys.modules, name)
    arguments = ["scoring", *QUICK_OPTIONS, "--envs=2", "--rectangles"]
    arguments += ["--baselines", "onnx", "eager", "--areas", "0.02", "0.025"]
    (line,) = run_main("patch_env.benchmarks.speed.__main__", *arguments)
    rates = line["queries_per_second"]
    assert list(rates) == ["onnx", "eager", "2%", "2.5%", "rectangles"]
    assert line["ratio"]["2%"] == pytest.approx(rates["2%"] / rates["onnx"], abs=0.01)
    assert line["logit_error"] < 1e-3


def test_the_first_steps_benchmark_reports_after_each_timing(run_main):
    arguments = ["first-steps", *QUICK_OPTIONS, "--rounds=2", "--envs=2", "--baselines=eager"]
    (line,) = run_main("patch_env.benchmarks.speed.__main__", *arguments)
    ratios = line["cumulative_ratio_by_step_count"]
    assert list(ratios) == ["5", "10"]
    assert min(ratios.values()) > 0


def test_the_memory_benchmark_measures_after_the_last_attack(run_main):
    (line,) = run_main("scripts.speed.__main__", "memory", *QUICK_OPTIONS, "--attacks=2")
    assert list(line["megabytes_after_tasks"]) == ["2"]


@pytest.mark.parametrize(("confidence", "expected"), [(50, True), (1.5, False)])
def test_both_timed_certification_methods_agree(confidence, expected):
    from scripts.speed.certification import compare_certification

    exhaustive_results, package_results = compare_certification(
        Victim(RedRegionClassifier(confidence)), read_tasks([create_dark_image()]), batch_size=64
    )
    assert exhaustive_results.certified == [expected]
    assert package_results.certified == [expected]


def test_the_frontier_compares_runs_on_their_common_images(tmp_path):
    from scripts.figures import plot_frontier

    low_effort_records = [
        create_record("a", "success", 10, 0.04),
        create_record("b", "failure", 100, 0.16),
    ]
    write_run(tmp_path / "low", low_effort_records, agent="guided,effort=4")
    query_counts = {"a": 2, "b": 4, "c": 900}
    default_records = [
        create_record(name, "success", count, 0.02) for name, count in query_counts.items()
    ]
    write_run(tmp_path / "default", default_records, agent="guided")
    (axes,) = plot_frontier([tmp_path]).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[3, 2]], [[55, 4]]]
    assert [text.get_text() for text in axes.texts] == ["1 of 2"]


def test_training_curves_average_seeds_and_baselines_count_failures(tmp_path, run_main):
    from scripts.figures import plot_training

    records = [create_record("a", "success", 10), create_record("b", "failure", 32)]
    write_run(tmp_path / "random", records, agent="random")
    for seed, cost in enumerate((10, 20)):
        policy = {"agent": "policy", "agent_settings": {"path": f"runs/ppo-{seed}"}}
        write_run(tmp_path / f"ppo-{seed}", [create_record("a", "success", 4 + 4 * seed)], **policy)
        row = {"queries": 64, "queries_per_success": cost}
        (tmp_path / f"ppo-{seed}/evaluations.jsonl").write_text(json.dumps(row))
    curve_axes, run_axes = plot_training([tmp_path]).axes
    (curve,) = curve_axes.lines
    assert curve.get_xydata().tolist() == [[64, 15]]
    points = [line for line in run_axes.lines if line.get_marker() == "o"]
    costs = {point.get_ydata()[0]: point.get_xdata()[0] for point in points}
    assert costs == {"random": 42, "ppo": 6}

    run_main("scripts.figures", "training", tmp_path, "--out", tmp_path / "figure.png")
    assert (tmp_path / "figure.png").is_file()

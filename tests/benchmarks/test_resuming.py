"""A run's directory holds one experiment, and an interrupted run loses nothing."""

import errno
import importlib
import json
import sys
from functools import partial

import pytest
import torch
from bench_command import run_bench
from filelock import FileLock
from PIL import Image
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import Strategy, Victim
from patch_env.agents.strategies.guided.guided import Guided
from patch_env.benchmarks.runs import runner
from patch_env.benchmarks.runs.records import read_records
from patch_env.benchmarks.runs.run_settings import read_run_settings

MODEL = RedRegionClassifier(4)
COUNTED_MODEL = CountingClassifier(4)
VICTIM = Victim(COUNTED_MODEL, size=48, classes=list("abc"))


def compute_scores(images):
    return MODEL(images)


def compute_noisy_scores(images):
    return MODEL(images) + torch.rand(len(images), 3) / 10


def compute_labels(images):
    return MODEL(images).argmax(1)


class FileStrategy(Strategy):
    def __init__(self, path="default.txt", log="log.txt"):
        pass

    def provenance(self):
        return {"weights_sha256": "the agent's", "epochs": 3}

    def ask(self):
        return self.search.random(4)


@pytest.fixture
def bench(task_list, monkeypatch):
    monkeypatch.chdir(task_list.parent)

    def run_on_victim(*options, victim="VICTIM", out="out"):
        defaults = [f"--victim={__name__}:{victim}", "--preset=MPA_RGB", "--budget=20"]
        return run_bench(task_list, *defaults, *options, out=out)

    return run_on_victim


def test_an_interrupted_run_resumes_with_nothing_lost_or_repeated(bench, tmp_path):
    complete = bench(out="complete")
    bench("--limit=2")
    with (tmp_path / "out/results.jsonl").open("a") as file:
        file.write('{"task": "2-trunc')
    assert bench() == complete
    assert bench("--skip=2", out="tail").records == complete.records[2:]


def test_a_finished_run_only_verifies_its_victim(bench):
    complete = bench("--budget=100")
    image_count = COUNTED_MODEL.image_count
    assert bench("--budget=100") == complete
    assert COUNTED_MODEL.image_count - image_count <= 12


@pytest.mark.parametrize(
    ("error", "exit_code"), [(OSError(errno.ENOSPC, "full"), 2), (KeyboardInterrupt, 130)]
)
@pytest.mark.parametrize("together", [1, 2])
def test_a_full_disk_or_ctrl_c_loses_nothing(bench, monkeypatch, error, exit_code, together):
    append_record = runner.append_record

    def append_only_once(directory, record, files):
        if read_records(directory):
            with (directory / "results.jsonl").open("a") as file:
                file.write(record.model_dump_json()[:50])
            raise error
        append_record(directory, record, files)

    with monkeypatch.context() as patched:
        patched.setattr(runner, "append_record", append_only_once)
        interrupted = bench(f"--together={together}")
    assert interrupted.exit_code == exit_code
    assert len(interrupted.records) == 1
    assert bench() == bench(out="complete")


def test_an_unreadable_image_is_an_error_record_until_it_is_repaired(bench, tmp_path):
    (tmp_path / "1.png").write_text("not an image")
    for _ in range(2):
        exit_code, records = bench()
        assert exit_code == 2
        assert [record.is_error for record in records] == [False, True, False, False]
        assert "1.png cannot be read" in records[1].error
    Image.fromarray(create_dark_image(1)).save(tmp_path / "1.png")
    assert bench() == bench(out="complete")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--seed=1", "stored seed=0, requested seed=1. Pass --seed 0 or a new --out directory"),
        ("--agent=reinforce", "stored agent='shrink', requested agent='reinforce'"),
        ("--defence=lgs", "requested defences=['lgs']"),
    ],
)
def test_other_settings_are_rejected(bench, capsys, option, message):
    stored = bench("--limit=1").records
    assert bench(option) == (2, stored)
    assert message in capsys.readouterr().err


def test_a_second_writer_is_rejected(bench, tmp_path, capsys):
    stored = bench("--limit=1").records
    with FileLock(tmp_path / "out/.lock"):
        assert bench() == (2, stored)
    assert "in use" in capsys.readouterr().err


def test_changed_weights_are_rejected(bench, monkeypatch, capsys):
    bench("--limit=1")
    monkeypatch.setitem(COUNTED_MODEL._buffers, "spot", COUNTED_MODEL.spot * 2)
    assert bench().exit_code == 2
    assert "stored weights_sha256=" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--limit=1"]])
def test_a_changed_image_is_rejected(bench, tmp_path, capsys, options):
    bench(*options)
    Image.fromarray(create_dark_image(9)).save(tmp_path / "0.png")
    assert bench(*options).exit_code == 2
    assert "0.png with other content" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("victim", "confidence"),
    [("compute_scores", 4.01), ("compute_noisy_scores", 5), ("compute_labels", 7)],
)
def test_a_changed_function_is_rejected(bench, monkeypatch, capsys, victim, confidence):
    torch.manual_seed(0)
    bench = partial(bench, "--classes=3", "--agent=random", victim=victim)
    assert bench("--limit=1").exit_code == 0
    assert bench("--limit=3").exit_code == 0
    monkeypatch.setattr(MODEL, "confidence", confidence)
    assert bench().exit_code == 2
    assert "now gives other scores" in capsys.readouterr().err


def test_reordered_class_names_of_a_victim_without_a_size_are_rejected(bench, tmp_path, capsys):
    for names, exit_code in (("a\nb\nc", 0), ("a\nb\nc", 0), ("b\na\nc", 2)):
        (tmp_path / "names.txt").write_text(names)
        result = bench("--limit=1", "--classes=names.txt", victim="compute_scores")
        assert result.exit_code == exit_code
    assert "stored class" in capsys.readouterr().err


def test_changed_agent_code_is_rejected(bench, tmp_path, monkeypatch, capsys):
    code = "import patch_env as p\nclass Mine(p.Strategy): ask = lambda s: s.search.random(%d)"
    monkeypatch.syspath_prepend(tmp_path)
    for batch_size, exit_code in ((2, 0), (2, 0), (30, 2)):
        (tmp_path / "my_agent.py").write_text(code % batch_size)
        sys.modules.pop("my_agent", None)
        importlib.invalidate_caches()
        assert bench("--agent=my_agent:Mine", "--limit=1").exit_code == exit_code
    assert "stored agent_sha256=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "changed_path"),
    [
        (",path=weights.txt", "weights.txt"),
        (",path=weights", "weights/layer/0.txt"),
        (',path=["weights.txt"]', "weights.txt"),
        ("", "default.txt"),
    ],
)
def test_a_changed_file_behind_an_agent_setting_is_rejected(
    bench, tmp_path, capsys, settings, changed_path
):
    path = tmp_path / changed_path
    path.parent.mkdir(parents=True, exist_ok=True)
    for content, exit_code in (("1", 0), ("1", 0), ("2", 2)):
        path.write_text(content)
        result = bench(f"--agent={__name__}:FileStrategy{settings}", "--limit=1")
        assert result.exit_code == exit_code
        (tmp_path / "log.txt").write_text("A file that appears during the run is no input.")
    assert "stored agent_files.path" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        ["--preset=DevoPatch", "--agent=devopatch,images=fills"],
        ["--preset=RegionPatch-v0,images=fills"],
    ],
)
def test_changed_fill_images_are_rejected(bench, tmp_path, capsys, options):
    (tmp_path / "fills/1").mkdir(parents=True)
    for seed, exit_code in ((0, 0), (0, 0), (1, 2)):
        Image.fromarray(create_dark_image(seed)).save(tmp_path / "fills/1/0.png")
        assert bench(*options, "--limit=1").exit_code == exit_code
    assert "_files.images=" in capsys.readouterr().err


def test_an_agents_provenance_is_stored_and_overwrites_nothing(bench, tmp_path):
    bench(f"--agent={__name__}:FileStrategy", "--limit=1")
    stored = json.loads((tmp_path / "out/run.json").read_text())
    assert stored["epochs"] == 3
    assert stored["agent_weights_sha256"] == "the agent's"
    assert len(stored["weights_sha256"]) == 64


def test_a_run_keeps_the_defaults_that_it_began_with(
    bench, textures, tmp_path, monkeypatch, capsys
):
    def set_default_effort(effort):
        monkeypatch.setattr(Guided, "get_default_settings", lambda *arguments: {"effort": effort})

    bench = partial(bench, "--preset=TPA_N8_2%", f"--dictionary={textures}")
    set_default_effort(8)
    bench("--limit=1")
    complete = bench(out="complete")
    assert read_run_settings(tmp_path / "out").agent_settings["effort"] == 8
    set_default_effort(4)
    assert bench("--limit=2").exit_code == 0
    assert bench("--agent=guided,effort=8") == complete
    assert bench("--agent=guided,effort=4").exit_code == 2
    assert "stored agent_settings.effort=8" in capsys.readouterr().err

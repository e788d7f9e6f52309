"""Task order, shared batches and Dask workers do not change a run's records."""

import json
import multiprocessing
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from bench_command import run_bench
from dask.system import CPU_COUNT
from distributed import LocalCluster
from PIL import Image
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim
from patch_env.agents.experiment import create_experiment
from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs import cluster
from patch_env.benchmarks.runs.jobs import create_jobs
from patch_env.benchmarks.runs.records import read_records
from patch_env.inputs.tasks import read_tasks

MODEL = CountingClassifier(4)
VICTIM = Victim(MODEL, size=48, classes=list("abc"))
INCREMENTAL_VICTIM = Victim(RedRegionClassifier(50), size=48, backend="incremental")


def compute_scores(images):
    return MODEL(images)


def compute_scores_and_kill_first_worker(images):
    """Each worker process logs its state during its first attacks, and the first one then dies."""
    if multiprocessing.parent_process() and MODEL.call_count == 12:
        log_path = Path(os.environ["WORKER_LOG"])
        is_first_worker = not log_path.exists()
        state = {
            "trims_memory": "MALLOC_TRIM_THRESHOLD_" in os.environ,
            "thread_count": torch.get_num_threads(),
        }
        with log_path.open("a") as file:
            print(json.dumps(state), file=file)
        if is_first_worker:
            os._exit(9)
    return MODEL(images)


def reject_batches_with_white_corner(images):
    if images[:, :, 0, 0].eq(1).all(1).any() and len(images) > 1:
        raise RuntimeError("this image is rejected in a batch")
    return MODEL(images)


def reject_white_corner(images):
    if images[:, :, 0, 0].eq(1).all(1).any():
        raise RuntimeError("this image is rejected")
    return MODEL(images)


def compute_labels(images):
    return MODEL(images).argmax(1)


@pytest.fixture
def bench(task_list, textures):
    def run_on_victim(*options, victim="VICTIM", out="out"):
        defaults = [f"--victim={__name__}:{victim}", f"--dictionary={textures}", "--budget=60"]
        return run_bench(task_list, *defaults, "--preset=TPA_N4_10%", *options, out=out)

    return run_on_victim


def test_attacks_with_shared_batches_make_fewer_calls_for_the_same_patches(bench):
    patches = {}
    call_counts = {}
    for together in (1, 3):
        initial_count = MODEL.call_count
        result = bench(f"--together={together}", "--preset=TPA_N4_4", out=str(together))
        patches[together] = [(record.queries, record.patches) for record in result.records]
        call_counts[together] = MODEL.call_count - initial_count
    assert patches[3] == patches[1]
    assert call_counts[3] < 0.8 * call_counts[1]


def test_a_blocking_agent_gives_the_same_records_with_shared_batches(bench):
    bench = partial(bench, "--agent=ppo", "--limit=2")
    assert bench("--together=2", out="together") == bench()


def test_shared_batches_count_the_passes_that_were_made(task_list, tmp_path):
    options = [f"--victim={__name__}:INCREMENTAL_VICTIM", "--preset=MPA_RGB", "--budget=16"]
    run_bench(task_list, *options, "--together=2", "--limit=2")
    passes = [record.forward_passes for record in read_records(tmp_path / "out")]
    assert passes == [17, 17]  # One fills the activation cache.


def test_one_tasks_error_fails_no_other_and_stays_in_the_denominator(bench, tmp_path, capsys):
    image = create_dark_image(1)
    image[0, 0] = 255
    Image.fromarray(image).save(tmp_path / "1.png")
    options = ["--together=3", "--limit=3", "--agent=guided,batch=4"]
    result = bench(*options, victim="reject_batches_with_white_corner")
    assert result.exit_code == 2
    assert result.statuses == {"0.png": "success", "1.png": "error", "2.png": "success"}
    assert "2 of 3 attacks succeeded" in capsys.readouterr().out


def test_a_rejected_first_image_fails_only_its_own_task(bench, tmp_path):
    Image.new("RGB", (48, 48), "white").save(tmp_path / "0.png")
    for _ in range(2):
        result = bench("--limit=2", victim="reject_white_corner")
        assert result.statuses == {"0.png": "error", "1.png": "success"}


def test_the_order_of_tasks_changes_nothing(bench, task_list):
    forwards = bench("--targeted")
    header, *rows = task_list.read_text().splitlines()
    task_list.write_text("\n".join([header, *reversed(rows)]))
    assert bench("--targeted", out="backwards") == forwards


def test_a_scheduler_gives_the_same_records(bench):
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as local:
        result = bench(f"--scheduler={local.scheduler_address}", out="cluster")
    assert result == bench()


def test_a_run_survives_a_killed_local_worker(bench, task_list, tmp_path, monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    monkeypatch.setenv("WORKER_LOG", str(tmp_path / "workers.jsonl"))
    task_list.write_text(task_list.read_text() + "missing.png,0,1\n")
    bench = partial(bench, victim="compute_scores_and_kill_first_worker")
    result = bench("--workers=1", out="workers")
    assert result.exit_code == 2
    assert result.statuses["missing.png"] == "error"
    assert result.records[:-1] == bench().records[:-1]
    _, restarted = map(json.loads, (tmp_path / "workers.jsonl").read_text().splitlines())
    assert not restarted["trims_memory"]
    assert restarted["thread_count"] == CPU_COUNT


@pytest.mark.parametrize(
    ("victim", "change", "message"),
    [
        ("VICTIM", {"seed": 1}, "stored seed=0, requested seed=1"),
        ("compute_scores", {}, "on a fixed image"),
        ("compute_labels", {}, "on the tasks' images"),
    ],
)
def test_a_worker_rejects_another_experiment(task_list, monkeypatch, victim, change, message):
    settings = {"victim": f"{__name__}:{victim}", "preset": "MPA_RGB", "budget": 1}
    if victim == "compute_labels":
        settings["classes"] = 3
    monkeypatch.setattr(MODEL, "confidence", 0.2)  # The dark images' red score is 0.43.
    run_bench(task_list, *(f"--{name}={value}" for name, value in settings.items()))
    experiment = create_experiment(AttackSettings(**settings))
    client_json = cluster._serialize_run_settings(experiment, task_list.parent / "out")
    (job, *_) = create_jobs(read_tasks(task_list), targeted=False)
    monkeypatch.setattr(MODEL, "confidence", 0.7)
    with pytest.raises(InputError, match=message):
        cluster._run_job(
            json.dumps(settings | change), client_json, job, 0, job.task.path.read_bytes()
        )

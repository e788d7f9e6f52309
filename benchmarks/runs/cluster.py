"""Jobs on Dask workers. Only the client writes, so workers never access the run's directory."""

import json
import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import torch

from patch_env.agents.attack import attack_task
from patch_env.agents.experiment import Experiment, create_experiment
from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs.jobs import Job, JobOutput
from patch_env.benchmarks.runs.resuming import select_comparable_values
from patch_env.benchmarks.runs.run_settings import RunSettings, read_run_settings
from patch_env.errors import InputError
from patch_env.identity.check import VictimCheck, find_mismatch
from patch_env.identity.probe import LABEL_IMAGE_COUNT

try:
    import dask
    import distributed
    from dask.system import CPU_COUNT
except ImportError as error:
    raise InputError("workers need Dask: pip install 'patchattack-gym[cluster]'") from error

MAX_SUBMITTED_JOBS = 1024
"""The scheduler holds each submitted job's image in memory."""

_THREADS_VARIABLE = "PATCHATTACK_WORKER_THREADS"
_GPU_VARIABLE = "PATCHATTACK_WORKER_GPU"

_LOCAL_CONFIG = {
    # Dask's value returns each freed tensor's memory to the system, which halves a worker's speed.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.profile.enabled": False,
}


class _ResourcePlugin(distributed.WorkerPlugin):
    """Assigns a local worker its thread count and GPU, and does so again after a restart."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count

    def setup(self, worker: distributed.Worker) -> None:
        os.environ[_THREADS_VARIABLE] = str(max(1, CPU_COUNT // self._worker_count))
        if torch.cuda.is_available():
            os.environ[_GPU_VARIABLE] = str(int(str(worker.name)) % torch.cuda.device_count())


@contextmanager
def open_client(worker_count: int | None, scheduler: str | None) -> Iterator[distributed.Client]:
    """Yield a client of `scheduler`, or of `worker_count` new processes on this machine."""
    with ExitStack() as stack:
        address: str | distributed.LocalCluster | None = scheduler
        if worker_count:
            stack.enter_context(dask.config.set(_LOCAL_CONFIG))
            address = distributed.LocalCluster(
                n_workers=worker_count,
                host="127.0.0.1",
                threads_per_worker=1,
                memory_limit=0,
                dashboard_address=None,
            )
            stack.enter_context(address)
        client = stack.enter_context(distributed.Client(address))
        if worker_count:
            client.register_plugin(_ResourcePlugin(worker_count))
        yield client


def _require_no_mismatch(mismatch: str | None) -> None:
    if mismatch:
        raise InputError(f"a worker's experiment differs from the client's: {mismatch}")


@lru_cache(2)
def _load_experiment(requested_json: str, client_json: str) -> tuple[Experiment, RunSettings]:
    """On a worker, create the experiment and compare it with the client's `RunSettings`."""
    # Both hold for the calling thread only, so the plugin cannot apply them.
    if thread_count := os.environ.get(_THREADS_VARIABLE):
        torch.set_num_threads(int(thread_count))
    if gpu_index := os.environ.get(_GPU_VARIABLE):
        torch.cuda.set_device(int(gpu_index))
    client_settings = RunSettings(**json.loads(client_json))
    requested = AttackSettings(**json.loads(requested_json))
    experiment = create_experiment(requested, client_settings.defaults)
    worker_settings = RunSettings.from_experiment(experiment)
    _require_no_mismatch(
        find_mismatch(
            select_comparable_values(client_settings, client_settings),
            select_comparable_values(worker_settings, client_settings),
            VictimCheck(experiment.victim, client_settings.probe),
        )
    )
    return experiment, client_settings


def _run_job(
    requested_json: str, client_json: str, job: Job, job_index: int, content: bytes
) -> JobOutput:
    """On a worker, attack the image file whose bytes are `content`."""
    experiment, client_settings = _load_experiment(requested_json, client_json)
    victim = experiment.victim
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, job.task.path.name)
        path.write_bytes(content)
        # Labels on the fixed images say little, and the probe covers the first tasks' images too.
        probe = client_settings.probe
        if probe and job_index < LABEL_IMAGE_COUNT and victim.inner.feedback != "scores":
            check = VictimCheck(victim, probe, [path])
            _require_no_mismatch(find_mismatch({}, {}, check))
        return job.create_output(attack_task(experiment, replace(job.task, image=path)))


def _serialize_run_settings(experiment: Experiment, directory: Path) -> str:
    """Return all that a worker must match: also the fields that an older `run.json` lacks."""
    settings = RunSettings.from_experiment(experiment)
    settings = settings.replace(probe=read_run_settings(directory).probe)
    return json.dumps(settings.to_json_dict(exclude_unset=True))


def execute_on_workers(
    client: distributed.Client, experiment: Experiment, jobs: list[Job], directory: Path
) -> Generator[JobOutput]:
    """An `Executor` whose workers each load the experiment. Dask reruns a dead worker's jobs."""
    client_json = _serialize_run_settings(experiment, directory)
    requested_json = json.dumps(
        experiment.requested_settings.get_explicit_values(), default=os.fspath
    )
    pending_jobs = enumerate(jobs)
    submitted_jobs: dict[distributed.Future, Job] = {}
    completed = distributed.as_completed()
    while True:
        for job_index, job in islice(pending_jobs, MAX_SUBMITTED_JOBS - len(submitted_jobs)):
            try:
                content = job.task.path.read_bytes()
            except OSError as error:
                yield job.create_output(error)
                continue
            future = client.submit(
                _run_job, requested_json, client_json, job, job_index, content, pure=False
            )
            submitted_jobs[future] = job
            completed.add(future)
        if not submitted_jobs:
            return
        future = next(completed)
        job = submitted_jobs.pop(future)
        yield job.create_output(future.exception()) if future.status == "error" else future.result()

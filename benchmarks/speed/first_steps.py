"""The first-steps benchmark: a new vector env's throughput, while its images are still new."""

import time
from argparse import Namespace
from itertools import product
from statistics import fmean

from patch_env.benchmarks.speed.command import (
    Measurements,
    describe_workload,
    load_tasks,
    load_victim,
)
from patch_env.benchmarks.speed.timing import COOLDOWN_SECONDS, measure_rate
from patch_env.benchmarks.speed.workloads import (
    BASELINE_RUNTIMES,
    TEXTURE_ENV_ID,
    create_env_workload,
    make_envs,
)

STEPS_PER_TIMING = 5


def measure_first_steps(options: Namespace) -> Measurements:
    """Queries per second since the first reset, including image decoding and clean predictions."""
    images = [task.image for task in load_tasks(options)]
    for name, env_count in product(options.victims, options.envs):
        victim = load_victim(name, options)
        batch_size = min(env_count, options.baseline_batch)
        baseline = BASELINE_RUNTIMES[options.baselines[0]](victim, batch_size)
        baseline()
        # As for the baseline, the export is not timed. This env's cached images are not reused.
        arguments = {"victim": victim, "tasks": images, "target": options.target}
        create_env_workload(make_envs(TEXTURE_ENV_ID, env_count, **arguments))()

        envs = make_envs(TEXTURE_ENV_ID, env_count, **arguments)
        baseline_rates = [measure_rate(baseline, options.seconds)]
        step_envs = None
        elapsed_seconds = 0.0
        ratio_by_step_count = {}
        for timing_count in range(1, options.rounds + 1):
            time.sleep(COOLDOWN_SECONDS)
            start_time = time.perf_counter()
            step_envs = step_envs or create_env_workload(envs)  # This makes the first reset.
            for _ in range(STEPS_PER_TIMING):
                step_envs()
            elapsed_seconds += time.perf_counter() - start_time
            baseline_rates.append(measure_rate(baseline, options.seconds))
            ratio = envs.oracle.queries / elapsed_seconds / fmean(baseline_rates)
            ratio_by_step_count[timing_count * STEPS_PER_TIMING] = round(ratio, 2)
        yield {
            **describe_workload(name, victim, env_count, len(images), options.target),
            "baseline_queries_per_second": round(fmean(baseline_rates), 1),
            "cumulative_ratio_by_step_count": ratio_by_step_count,
        }

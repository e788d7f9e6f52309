"""The scoring benchmark: the throughput of a vector env, and the accuracy of its logits."""

from argparse import Namespace
from itertools import product

import numpy as np
import torch

from patch_env.benchmarks.speed.command import (
    Measurements,
    describe_workload,
    load_tasks,
    load_victim,
)
from patch_env.benchmarks.speed.timing import measure_throughput
from patch_env.benchmarks.speed.workloads import (
    BASELINE_RUNTIMES,
    MONOCHROME_ENV_ID,
    TEXTURE_ENV_ID,
    create_env_workload,
    make_envs,
)
from patch_env.envs.vector import PatchVectorEnv
from patch_env.patches import Canvas
from patch_env.scoring.selection import create_scorer
from patch_env.victims.victim import Victim


def measure_scoring(options: Namespace) -> Measurements:
    """Queries per second through `gym.make_vec`, compared with the --baselines."""
    images = [task.image for task in load_tasks(options)]
    for name, env_count in product(options.victims, options.envs):
        victim = load_victim(name, options)
        arguments = {"victim": victim, "tasks": images, "target": options.target}
        envs_by_name = {
            f"{100 * area:g}%": make_envs(TEXTURE_ENV_ID, env_count, patch_area=area, **arguments)
            for area in options.areas
        }
        if options.rectangles:
            envs_by_name["rectangles"] = make_envs(
                MONOCHROME_ENV_ID, env_count, step="all", **arguments
            )

        batch_size = min(env_count, options.baseline_batch)
        workloads = {key: BASELINE_RUNTIMES[key](victim, batch_size) for key in options.baselines}
        for key, envs in envs_by_name.items():
            workloads[key] = create_env_workload(envs, len(images))
        rates = measure_throughput(workloads, options.seconds, options.rounds)
        baseline_rate = rates[options.baselines[0]]
        canvas = Canvas(victim.prepare(images[0]))
        yield {
            **describe_workload(name, victim, env_count, len(images), options.target),
            "queries_per_second": rates,
            "ratio": {key: round(rates[key] / baseline_rate, 2) for key in envs_by_name},
            "logit_error": max(
                _measure_logit_error(victim, envs, canvas) for envs in envs_by_name.values()
            ),
        }


@torch.no_grad()
def _measure_logit_error(victim: Victim, envs: PatchVectorEnv, canvas: Canvas) -> float:
    """Return the largest difference from eager float32, for a batch of patches on task 0."""
    space = envs.episodes.space
    batch_size = envs.num_envs
    actions = np.random.default_rng(1).integers(space.sizes, size=(batch_size, 1, len(space.sizes)))
    patches = space.decode(actions, np.tile(envs.oracle.ledger(0).goal, (batch_size, 1)))
    canvases = [canvas] * batch_size
    expected = create_scorer(victim, eager_query_count=batch_size).score(canvases, patches).logits
    actual = create_scorer(victim, victim.precision).score(canvases, patches).logits
    return (actual - expected).abs().max().item()

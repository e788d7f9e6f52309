"""`TabularPatch-v0`, and Gymnasium's vectorised CartPole."""

from argparse import Namespace
from itertools import cycle

import gymnasium
from gymnasium.vector import VectorEnv

from patch_env.benchmarks.speed.command import Measurements
from patch_env.benchmarks.speed.timing import Workload, measure_throughput

ENV_COUNTS = (1, 64, 1024)

ACTION_BATCH_COUNT = 257
"""Sampled ahead, since sampling takes longer than CartPole's step."""


def _create_workload(envs: VectorEnv) -> Workload:
    envs.reset(seed=0)
    envs.action_space.seed(0)
    batches = cycle([envs.action_space.sample() for _ in range(ACTION_BATCH_COUNT)])

    def step_envs() -> int:
        envs.step(next(batches))
        return envs.num_envs

    return step_envs


def measure_tables(options: Namespace) -> Measurements:
    """Steps a second on the training tables, compared with vectorised CartPole."""
    for env_count in ENV_COUNTS:
        workloads = {
            env_id: _create_workload(gymnasium.make_vec(env_id, env_count, "vector_entry_point"))
            for env_id in ("TabularPatch-v0", "CartPole-v1")
        }
        rates = measure_throughput(workloads, options.seconds, options.rounds)
        ratio = rates["TabularPatch-v0"] / rates["CartPole-v1"]
        yield {"envs": env_count, **rates, "ratio": round(ratio, 3)}

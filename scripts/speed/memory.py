"""The memory that many envs, or many attacks in one process, need."""

from argparse import Namespace

import numpy as np
import psutil

from patch_env import attack
from patch_env.benchmarks.speed.command import Measurements, load_victim
from patch_env.benchmarks.speed.workloads import TEXTURE_ENV_ID, create_env_workload, make_envs

ENV_COUNT = 500
ATTACKS_PER_MEASUREMENT = 1000


def _get_resident_megabytes() -> int:
    return psutil.Process().memory_info().rss // 10**6


def measure_memory(options: Namespace) -> Measurements:
    """Resident memory with 500 envs, or after every 1,000 of --attacks on new images."""
    victim = load_victim(options.victims[0], options)
    if not options.attacks:
        step_envs = create_env_workload(make_envs(TEXTURE_ENV_ID, ENV_COUNT, victim=victim))
        step_envs()
        yield {"victim": victim.name, "envs": ENV_COUNT, "megabytes": _get_resident_megabytes()}
        return
    rng = np.random.default_rng(0)
    megabytes = {}
    for attack_count in range(1, options.attacks + 1):
        attack(rng.integers(256, size=(*victim.size, 3), dtype=np.uint8), victim, budget=8)
        if attack_count % ATTACKS_PER_MEASUREMENT == 0 or attack_count == options.attacks:
            megabytes[attack_count] = _get_resident_megabytes()
    yield {"victim": victim.name, "megabytes_after_tasks": megabytes}

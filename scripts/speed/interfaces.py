"""The speed of each interface: envs, whole attacks and commands."""

import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium
from torch import Tensor

from patch_env import InputError, SB3VecEnv, Victim, attack
from patch_env.agents.catalogue import AGENTS, resolve_agent
from patch_env.agents.presets import find_preset
from patch_env.benchmarks.runs.records import read_records
from patch_env.benchmarks.speed.command import Measurements, load_victim
from patch_env.benchmarks.speed.timing import Workload, measure_throughput
from patch_env.benchmarks.speed.workloads import (
    BASELINE_RUNTIMES,
    MONOCHROME_ENV_ID,
    TEXTURE_ENV_ID,
    create_env_workload,
    make_envs,
)
from patch_env.inputs.images import get_sample_image_path

TARGET = 1
TEXTURE_CLASS = 45
"""Not `TARGET`, so that a timed attack fails and spends its whole budget."""


def _create_single_env_workload(victim: Victim) -> Workload:
    env = gymnasium.make(TEXTURE_ENV_ID, victim=victim)

    def run_episode() -> int:
        env.reset()
        env.step(env.action_space.sample())
        return 1

    return run_episode


def _create_sb3_workload(victim: Victim, env_count: int) -> Workload:
    envs = make_envs(TEXTURE_ENV_ID, env_count, victim=victim)
    sb3_envs = SB3VecEnv(envs)
    sb3_envs.reset()

    def step_envs() -> int:
        sb3_envs.step(envs.action_space.sample())
        return env_count

    return step_envs


def _create_attack_workload(victim: Victim, **settings: Any) -> Workload:
    """Run whole attacks, including their setup and final check, each with a new seed."""
    seeds = count()
    return lambda: attack(victim=victim, target=TARGET, seed=next(seeds), **settings).queries


def measure_interfaces(options: Namespace) -> Measurements:
    """Queries per second through a single env, SB3VecEnv, and short and long attacks."""
    for name in options.victims:
        victim = load_victim(name, options)
        workloads = {key: BASELINE_RUNTIMES[key](victim, 1) for key in options.baselines}
        workloads["single env"] = _create_single_env_workload(victim)
        workloads["sb3 x16"] = _create_sb3_workload(victim, 16)
        for agent, budget in (("guided", 5), ("guided", 100), ("reinforce", 100)):
            workloads[f"{agent}, {budget} queries"] = _create_attack_workload(
                victim, agent=agent, preset="TPA_N1_4%", texture_class=TEXTURE_CLASS, budget=budget
            )
        rates = measure_throughput(workloads, options.seconds, options.rounds)
        yield {"victim": victim.name, "queries_per_second": rates}


def _compute_trivial_logits(images: Tensor) -> Tensor:
    """Return 1,000 logits that depend on a few pixels. Class 0 always has the largest."""
    return images[:, 0, ::4, ::11].flatten(1)[:, :1000].cumsum(1) / -99


def _find_attack_settings(agent: str) -> dict[str, object] | None:
    """Return a preset that `agent` supports, with its texture class; None if there is none."""
    for name in ("TPA_N4_4%", "MPA_RGB", "Pixel_20"):
        preset = find_preset(name, targeted=True)
        try:
            uses_textures = resolve_agent(agent, preset).uses_textures(preset)
        except InputError:
            continue
        return {"preset": name, "texture_class": TEXTURE_CLASS if uses_textures else None}
    return None


def measure_overhead(options: Namespace) -> Measurements:
    """Queries per second of the envs and the agents, on a victim of negligible cost."""
    victim = Victim(_compute_trivial_logits, size=224, output="logits", device=options.device)
    workloads = {}
    for env_count in (16, 500):
        for env_id in (TEXTURE_ENV_ID, MONOCHROME_ENV_ID):
            env_name = env_id.removeprefix("patch_env:").removesuffix("-v0")
            envs = make_envs(env_id, env_count, victim=victim, step="all")
            workloads[f"{env_name} x{env_count}"] = create_env_workload(envs)
    yield {"queries_per_second": measure_throughput(workloads, options.seconds, options.rounds)}

    workloads = {
        agent: _create_attack_workload(victim, agent=agent, budget=400, **settings)
        for agent in AGENTS
        if (settings := _find_attack_settings(agent))
    }
    yield {"queries_per_second": measure_throughput(workloads, seconds=0.1, round_count=1)}


def measure_commands(options: Namespace) -> Measurements:
    """Seconds from start to exit of `attack` and `bench`, on the attack of `make demo`."""
    executable = Path(sys.executable).with_name("patchattack")
    with tempfile.TemporaryDirectory() as directory:
        tasks_path = Path(directory, "tasks.csv")
        tasks_path.write_text("image\n" + f"{get_sample_image_path()}\n" * 2)
        for command, arguments in (("attack", []), ("bench", [f"--tasks={tasks_path}"])):
            output_directory = Path(directory, command)
            start_time = time.perf_counter()
            subprocess.run(
                [executable, command, *arguments, "--target=lionfish", f"--out={output_directory}"],
                check=True,
                capture_output=True,
            )
            elapsed_seconds = time.perf_counter() - start_time
            records = read_records(output_directory)
            yield {
                "command": command,
                "whole_seconds": elapsed_seconds,
                "queries": sum(record.queries or 0 for record in records),
                "seconds": sum(record.seconds or 0 for record in records),
            }

"""For each interface: seeded results that any device must reproduce, and a workload to time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from patch_env import SB3VecEnv, Victim, attack, attack_batch
from patch_env.benchmarks.speed.timing import Workload
from patch_env.benchmarks.speed.workloads import TEXTURE_ENV_ID, make_envs
from patch_env.envs.tensors import to_host
from patch_env.inputs.images import get_sample_image_path, open_image, to_pixels
from patch_env.patches import to_unit

LABEL = 0
"""The victim must predict this class for every image, so that each attack spends its budget."""

IMAGE_COUNT = 16
TARGETS = list(range(1, IMAGE_COUNT + 1))
ATTACK_BUDGET = 16
CHECK_BATCH_SIZE = 4
CHECK_ATTACK: dict[str, Any] = {"preset": "TPA_N1_4%", "agent": "random", "budget": 6, "seed": 0}
"""An agent that ignores scores, since rounding may change an adaptive one's next candidate."""

type Stepper = Callable[[], np.ndarray | Tensor]
"""Takes a step with new seeded actions, and returns the rewards [envs]."""


@dataclass(frozen=True)
class Interface:
    """One row of the table.

    Attributes:
        batch_size: the envs or images of the timed workload.
        tolerance: the largest error that rounding explains, relative to the results' variation.
    """

    name: str
    batch_size: int
    compute_results: Callable[[Victim], np.ndarray]
    create_workload: Callable[[Victim], Workload]
    tolerance: float = 0.01


def create_images(size: tuple[int, int]) -> Tensor:
    """Return float [IMAGE_COUNT, 3, height, width]: cyclic shifts of the sample image."""
    image = to_unit(to_pixels(open_image(get_sample_image_path()).resize(size[::-1])))
    return torch.stack([image.roll((13 * row, 29 * row), (1, 2)) for row in range(IMAGE_COUNT)])


def _create_env_arguments(victim: Victim, image_count: int) -> dict[str, Any]:
    images = create_images(victim.size)[:image_count]
    tasks = [(image, LABEL, target) for image, target in zip(images, TARGETS, strict=False)]
    return {"victim": victim, "tasks": tasks, "targeted": True}


def _create_single_stepper(victim: Victim, env_count: int) -> Stepper:
    env = gymnasium.make(TEXTURE_ENV_ID, **_create_env_arguments(victim, env_count))
    env.reset(seed=0)
    env.action_space.seed(0)

    def run_episode() -> np.ndarray:
        _, reward, *_ = env.step(env.action_space.sample())
        env.reset()
        return np.array([reward])

    return run_episode


def _create_vector_stepper(victim: Victim, env_count: int, array_type: str) -> Stepper:
    arguments = _create_env_arguments(victim, env_count)
    envs = make_envs(TEXTURE_ENV_ID, env_count, array_type=array_type, **arguments)
    envs.reset(seed=0)
    envs.action_space.seed(0)

    def step_envs() -> np.ndarray | Tensor:
        actions = envs.action_space.sample()
        if array_type == "torch":  # As a policy on the device would pass them.
            actions = torch.as_tensor(actions, device=victim.device)
        _, rewards, *_ = envs.step(actions)
        return rewards

    return step_envs


def _create_sb3_stepper(victim: Victim, env_count: int) -> Stepper:
    envs = make_envs(TEXTURE_ENV_ID, env_count, **_create_env_arguments(victim, env_count))
    envs.action_space.seed(0)
    sb3_envs = SB3VecEnv(envs)
    sb3_envs.seed(0)
    sb3_envs.reset()

    def step_envs() -> np.ndarray:
        _, rewards, *_ = sb3_envs.step(envs.action_space.sample())
        return rewards

    return step_envs


def _create_lavan_stepper(victim: Victim, env_count: int) -> Stepper:
    """Its steps return the gradients [envs, pixels], which depend on the whole forward pass."""
    arguments = _create_env_arguments(victim, env_count)
    envs = make_envs("patch_env:LaVAN-v0", env_count, **arguments)
    envs.reset(seed=0)
    envs.action_space.seed(0)

    def step_envs() -> np.ndarray:
        observations, *_ = envs.step(envs.action_space.sample())
        assert isinstance(observations, dict)
        return observations["gradient"]

    return step_envs


def _create_env_interface(
    name: str,
    env_count: int,
    create_stepper: Callable[[Victim, int], Stepper],
    tolerance: float = Interface.tolerance,
) -> Interface:
    def compute_results(victim: Victim) -> np.ndarray:
        step_envs = create_stepper(victim, min(env_count, CHECK_BATCH_SIZE))
        return np.stack([to_host(step_envs()) for _ in range(3)])

    def create_workload(victim: Victim) -> Workload:
        step_envs = create_stepper(victim, env_count)
        return lambda: len(step_envs())

    return Interface(name, env_count, compute_results, create_workload, tolerance)


def _compute_attack_results(victim: Victim) -> np.ndarray:
    images = create_images(victim.size)[:CHECK_BATCH_SIZE]
    results = [attack(image, victim, TARGETS[0], **CHECK_ATTACK) for image in images]
    return np.array([result.reward for result in results])


def _create_attack_workload(victim: Victim) -> Workload:
    image = create_images(victim.size)[0]
    seeds = count()
    return lambda: attack(image, victim, TARGETS[0], budget=ATTACK_BUDGET, seed=next(seeds)).queries


def _compute_batch_results(victim: Victim) -> np.ndarray:
    images = create_images(victim.size)[:CHECK_BATCH_SIZE].to(victim.device)
    result = attack_batch(images, victim, targets=TARGETS[:CHECK_BATCH_SIZE], **CHECK_ATTACK)
    return to_host(result.images - images)


def _create_batch_workload(victim: Victim) -> Workload:
    images = create_images(victim.size).to(victim.device)
    seeds = count()

    def attack_images() -> int:
        result = attack_batch(
            images, victim, targets=TARGETS, budget=ATTACK_BUDGET, seed=next(seeds)
        )
        return int(result.queries.sum())

    return attack_images


def list_interfaces(env_count: int) -> list[Interface]:
    """Return every interface, with `env_count` envs in the vector envs that place patches."""
    create_numpy_stepper = partial(_create_vector_stepper, array_type="numpy")
    create_torch_stepper = partial(_create_vector_stepper, array_type="torch")
    return [
        _create_env_interface("`gym.make`", 1, _create_single_stepper),
        _create_env_interface("`gym.make_vec`, NumPy", env_count, create_numpy_stepper),
        _create_env_interface("`gym.make_vec`, torch", env_count, create_torch_stepper),
        _create_env_interface("`SB3VecEnv`", env_count, _create_sb3_stepper),
        Interface("`attack`", 1, _compute_attack_results, _create_attack_workload),
        Interface("`attack_batch`", IMAGE_COUNT, _compute_batch_results, _create_batch_workload),
        # Rounding switches a few ReLUs on or off, which changes a gradient more than a score.
        _create_env_interface("`LaVAN-v0`", IMAGE_COUNT, _create_lavan_stepper, tolerance=0.05),
    ]

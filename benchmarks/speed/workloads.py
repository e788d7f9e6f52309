"""What the scoring benchmark times: a vector env, and the baseline runtimes."""

import copy
from contextlib import ExitStack
from itertools import chain, count
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import MultiDiscrete

from patch_env.benchmarks.speed.timing import Workload
from patch_env.envs.vector import PatchVectorEnv
from patch_env.errors import InputError
from patch_env.scoring.export import INPUT_NAME, export_module
from patch_env.torch_state import enable_full_float32
from patch_env.victims.victim import Victim

TEXTURE_ENV_ID = "patch_env:TexturePatch-v0"
MONOCHROME_ENV_ID = "patch_env:MonochromePatch-v0"


def make_envs(env_id: str, env_count: int, **arguments: Any) -> PatchVectorEnv:
    return cast(PatchVectorEnv, gymnasium.make_vec(env_id, env_count, **arguments))


def create_env_workload(envs: PatchVectorEnv, task_count: int = 0) -> Workload:
    """Step `envs` with new random actions, so that no query is served from the cache.

    The first `task_count` tasks are loaded beforehand, so that loading is not timed.
    """
    for index in range(task_count):
        envs.oracle.ledger(index)
    envs.reset(seed=0)
    rng = np.random.default_rng()
    sizes = cast(MultiDiscrete, envs.single_action_space).nvec
    # One call samples 64 steps, so that sampling takes a negligible fraction of the time.
    blocks = (rng.integers(sizes, size=(64, envs.num_envs, len(sizes))) for _ in count())
    actions = chain.from_iterable(blocks)

    def step_envs() -> int:
        envs.step(next(actions))
        return envs.num_envs

    return step_envs


def create_eager_workload(victim: Victim, batch_size: int) -> Workload:
    """Run the model in eager float32. As in the envs, TF32 is disabled on a GPU."""
    images = torch.rand(batch_size, 3, *victim.size, device=victim.device)

    @torch.no_grad()
    def run_model() -> int:
        with ExitStack() as stack:
            enable_full_float32(stack, victim.device)
            return len(victim.network(images).cpu())

    return run_model


def create_onnx_workload(victim: Victim, batch_size: int) -> Workload:
    """Run the model without preprocessing in ONNX Runtime, on the CPU, with default options."""
    from patch_env.victims.onnx_session import onnxruntime

    model = victim.network.model
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"cannot export victim {victim.name} to ONNX; pass --baselines eager")
    images = torch.rand(batch_size, 3, *victim.size)
    graph = export_module(copy.deepcopy(model).cpu(), images, any_batch=False)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, session_options)
    inputs = {INPUT_NAME: images.numpy()}

    def run_session() -> int:
        session.run(None, inputs)
        return batch_size

    return run_session


BASELINE_RUNTIMES = {"eager": create_eager_workload, "onnx": create_onnx_workload}

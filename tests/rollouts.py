"""Small envs for tests, and their step results by name."""

from typing import Any, NamedTuple

import gymnasium as gym
from tiny import RedRegionClassifier, create_dark_image

import patch_env  # noqa: F401  It registers the envs.

MONOCHROME = "patch_env:MonochromePatch-v0"
TEXTURE = "patch_env:TexturePatch-v0"
LAVAN = "patch_env:LaVAN-v0"
ENV_IDS = [
    env_id
    for env_id, spec in gym.registry.items()
    if str(spec.entry_point).startswith("patch_env.") and env_id != "TabularPatch-v0"
]
"""Every env that has a victim."""


class Step(NamedTuple):
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict


def add_defaults(arguments):
    image = {} if "tasks" in arguments else {"image": create_dark_image()}
    return {"victim": RedRegionClassifier()} | image | arguments


def make_env(env_id=MONOCHROME, **arguments):
    return gym.make(env_id, **add_defaults(arguments)).unwrapped


def make_vector_env(env_count, env_id=MONOCHROME, **arguments):
    return gym.make_vec(env_id, env_count, **add_defaults(arguments))


def run_step(env, action):
    return Step(*env.step(action))


def run_random_step(env):
    return run_step(env, env.action_space.sample())


def run_episode(env, actions):
    """Reset `env`, take each action, and return the last step."""
    env.reset()
    return [run_step(env, action) for action in actions][-1]

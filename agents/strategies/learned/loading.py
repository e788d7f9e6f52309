"""Loading stored priors: the two that ship with the package, and those that users train."""

from functools import cache, lru_cache
from pathlib import Path

import torch

from patch_env.agents.learning.policy_directory import PolicyDirectory
from patch_env.agents.strategies.learned.prior import Prior
from patch_env.errors import InputError
from patch_env.inputs.files import Json
from patch_env.spaces.texture import TextureSpace

SHIPPED_PRIORS = {False: "untargeted", True: "targeted"}
"""The names of the priors in the package, by whether the attack is targeted."""


def open_prior(name: str) -> PolicyDirectory:
    """Read the metadata of a prior. `name` is a shipped prior's name or a directory."""
    if name in SHIPPED_PRIORS.values():
        return _open_shipped_prior(name)
    directory = PolicyDirectory.read(name)
    if not directory.is_prior:
        raise InputError(
            f"prior {name} is not from --algorithm learned; run it with --agent policy,path=DIR"
        )
    return directory


@cache
def _open_shipped_prior(name: str) -> PolicyDirectory:
    return PolicyDirectory.read(Path(__file__).with_name(name))


def load_prior(name: str) -> tuple[Prior, Json]:
    """Return a frozen float64 network on the CPU, and the identity of its training textures."""
    return _load_prior_version(name, open_prior(name).weights_path.stat().st_mtime_ns)


@lru_cache(4)
def _load_prior_version(name: str, modification_time: int) -> tuple[Prior, Json]:
    """`modification_time` is only a cache key, so that a retrained prior is loaded again."""
    directory = open_prior(name)
    with torch.random.fork_rng(devices=[]):
        network = Prior(directory.metadata.space["count"])
    directory.load_weights(network)
    return network.double().eval().requires_grad_(False), directory.metadata.space


def get_texture_identity(space: TextureSpace) -> Json:
    """Return a value that is equal for spaces with the same textures, at any patch size."""
    identity = space.get_identity()
    return {
        "count": space.sizes[space.fields.texture.start],
        "textures": identity["textures"],
        "dictionary": identity["dictionary"],
    }

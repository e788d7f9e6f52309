"""A stored policy: a directory with `policy.json` and `policy.safetensors`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import Tensor, nn

from patch_env.agents.learning.metadata import PRIOR_ALGORITHM, PolicyMetadata
from patch_env.identity.hashes import hash_file
from patch_env.inputs.files import Json, PathLike, open_atomic, read_config, write_versioned
from patch_env.spaces.shipped import LEGACY_DICTIONARY_SHA256, SHIPPED_DICTIONARY_TYPES
from patch_env.victims.checkpoints import load_weights, read_tensors

FORMAT_VERSION = 2
METADATA_FILE = "policy.json"
WEIGHTS_FILE = "policy.safetensors"

_FORMAT_1_RECIPE = {
    "algorithm": "ppo",
    "form": {"step": "patch", "observation": "dict", "stop_at_success": True},
    "settings": {
        "policy_kwargs": {"net_arch": [64], "features_extractor_kwargs": {"cnn_output_dim": 64}},
    },
}
"""What inference needs of the one recipe that format 1 implies."""


def _migrate_format_1(content: Json) -> Json:
    """Format 1 names the dictionary `default-1` "default", and draws its pool with `seed`."""
    space = content["space"]
    training = content["training"] | {"pool_seed": content["training"]["seed"]}
    if dictionary := training["dictionary"]:
        space = space | {"dictionary": dictionary["sha256"]}
        if dictionary["name"] == "default" and dictionary["sha256"] == LEGACY_DICTIONARY_SHA256:
            training["dictionary"] = dictionary | {"name": "default-1"}
    return {"space": space, "recipe": _FORMAT_1_RECIPE, "training": training}


@dataclass(frozen=True)
class PolicyDirectory:
    path: Path
    metadata: PolicyMetadata

    @classmethod
    def read(cls, directory: PathLike) -> Self:
        """Read and validate the metadata. The weights are read by `load_weights`."""
        path = Path(str(directory)).expanduser()  # `path=7` in an agent's settings is an int.
        metadata = read_config(
            path / METADATA_FILE, PolicyMetadata, FORMAT_VERSION, _migrate_format_1
        )
        return cls(path, metadata)

    @property
    def weights_path(self) -> Path:
        return self.path / WEIGHTS_FILE

    @property
    def is_prior(self) -> bool:
        """Whether it holds a prior of the `learned` agent, and not an SB3 policy."""
        return self.metadata.recipe.algorithm == PRIOR_ALGORITHM

    @property
    def is_for_grid_task(self) -> bool:
        """Whether it was trained on a table."""
        return "max_queries" in self.metadata.space

    def write(self, weights: Mapping[str, Tensor]) -> None:
        # An actor and a critic may share layers, and safetensors rejects shared storage.
        copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
        with open_atomic(self.weights_path) as file:
            file.write(safetensors.torch.save(copies))
        content = self.metadata.to_json_dict(exclude_unset=True)
        write_versioned(self.path / METADATA_FILE, FORMAT_VERSION, content)

    def load_weights(self, network: nn.Module) -> None:
        load_weights(network, read_tensors(self.weights_path, "policy"), self.weights_path)

    def get_attack_defaults(self) -> Json:
        """Return its `pool_seed` and, if that is a shipped one, its `dictionary`."""
        training = self.metadata.training
        defaults: Json = {"pool_seed": training.pool_seed or 0}
        if training.dictionary and training.dictionary.get("name") in SHIPPED_DICTIONARY_TYPES:
            defaults["dictionary"] = training.dictionary["name"]
        return defaults

    def get_provenance(self) -> Json:
        """Return what `run.json` records about the policy."""
        return {
            "training_queries": self.metadata.training.queries,
            "training_victims": self.metadata.training.victims,
            "policy_sha256": hash_file(self.weights_path),
        }

"""The state of an unfinished batch of textures, which resumes exactly from its checkpoint."""

from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from patch_env.dictionary.builder import TextureBatch
from patch_env.dictionary.optimiser import ImagePyramid, PatchOptimiser
from patch_env.inputs.files import open_atomic
from patch_env.spaces.dictionary import TextureId

ADAM_BETAS = (0.3, 0.99)


class BatchState:
    """Textures of `side` pixels under Adam, and the generator of all randomness in their loss."""

    def __init__(self, texture_ids: list[TextureId], side: int, rng: torch.Generator) -> None:
        self.texture_ids = texture_ids
        self.rng = rng
        pyramid = ImagePyramid(len(texture_ids), side, rng)
        self.optimiser = PatchOptimiser(pyramid, partial(torch.optim.Adam, betas=ADAM_BETAS))


def save_checkpoint(state: BatchState, path: Path) -> None:
    tensors = {"jobs": torch.tensor(state.texture_ids), "rng": state.rng.get_state()}
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(tensors | state.optimiser.get_state()))


def load_checkpoint(batch: TextureBatch, side: int, device: torch.device) -> BatchState | None:
    """Return the batch's saved state, or None if no checkpoint covers it on this device type."""
    if not batch.checkpoint_path.exists():
        return None
    tensors = safetensors.torch.load(batch.checkpoint_path.read_bytes())
    texture_ids = [tuple(row) for row in tensors["jobs"].tolist()]
    rng = torch.Generator(device)
    has_same_device_type = tensors["rng"].shape == rng.get_state().shape
    if not (has_same_device_type and set(batch.texture_ids) <= set(texture_ids)):
        return None
    state = BatchState(texture_ids, side, rng)
    state.optimiser.set_state(tensors)
    rng.set_state(tensors["rng"])
    return state

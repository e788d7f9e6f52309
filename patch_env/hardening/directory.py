"""The files of a hardening directory: the checkpoint that a run resumes from, and its outputs."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from pydantic import NonNegativeInt

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.hardening.measurement import Accuracy
from patch_env.hardening.trainable import Weights
from patch_env.hardening.trainer import TrainerState
from patch_env.identity.probe import Probe
from patch_env.inputs.files import Json, open_atomic
from patch_env.victims.checkpoints import read_tensors

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.pt"
MODEL_FILE = "model.safetensors"
INITIAL_MODEL_FILE = "initial.safetensors"
RESULT_FILE = "hardening.json"


class Estimate(Config):
    """An upper bound of the held-out certified accuracy, as a fraction, after `step` steps."""

    step: int
    certified: float


class Progress(Config):
    """What a run has done so far.

    Attributes:
        description: the settings and hashes that a resume must match.
        step: the number of training steps.
        before, after: the initial and the best weights' accuracy, once it is measured.
    """

    description: Json
    probe: Probe | None
    step: NonNegativeInt = 0
    estimates: tuple[Estimate, ...] = ()
    before: Accuracy | None = None
    after: Accuracy | None = None

    @property
    def best_estimate(self) -> Estimate:
        """The highest, and of equal ones the latest."""
        return max(reversed(self.estimates), key=lambda estimate: estimate.certified)


class Checkpoint(NamedTuple):
    progress: Progress
    trainer_state: TrainerState
    best_weights: Weights


def read_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the directory's checkpoint, or None if a new run may write there."""
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        for name in (MODEL_FILE, INITIAL_MODEL_FILE):
            if (directory / name).exists():
                raise InputError(
                    f"cannot resume {directory}: it holds {name} but no {CHECKPOINT_FILE}. "
                    "Pass a new --out directory"
                )
        return None
    content = read_tensors(path, "checkpoint")
    if not (isinstance(content, dict) and "hardening_format" in content):
        raise InputError(f"{path} is not a checkpoint of harden. Pass a new --out directory")
    if (version := content["hardening_format"]) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version!r}, not {FORMAT_VERSION}; upgrade patchattack-gym"
        )
    progress = Progress(**json.loads(content["progress"]))
    return Checkpoint(progress, content["trainer_state"], content["best_weights"])


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    content = checkpoint._asdict() | {
        "hardening_format": FORMAT_VERSION,
        "progress": json.dumps(checkpoint.progress.to_json_dict()),
    }
    with open_atomic(directory / CHECKPOINT_FILE) as file:
        torch.save(content, file)


def write_weights(path: Path, weights: Weights) -> None:
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(weights))

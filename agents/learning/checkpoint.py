"""`checkpoint.pt`, from which training resumes, and its readable part, `evaluations.jsonl`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import NonNegativeInt

from patch_env.agents.learning.evaluation import Evaluation
from patch_env.agents.learning.learner import LearnerState
from patch_env.agents.learning.plan import TrainingDescription
from patch_env.agents.learning.table_plan import TableTrainingDescription
from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.identity.probe import Probe
from patch_env.inputs.files import Json, open_atomic
from patch_env.victims.checkpoints import read_tensors

FORMAT_VERSION = 2
CHECKPOINT_FILE = "checkpoint.pt"
EVALUATIONS_FILE = "evaluations.jsonl"


class CheckpointMetadata(Config):
    """A checkpoint's content, other than the learner's state.

    Attributes:
        queries: the training queries so far.
        description: None in format 1.
        format_1_settings: what that format has instead: `TrainingMetadata` merged with `Recipe`.
        probes: one for each victim; empty in format 1.
    """

    queries: NonNegativeInt
    evaluations: list[Evaluation]
    description: TrainingDescription | TableTrainingDescription | None = None
    format_1_settings: Json | None = None
    probes: tuple[Probe | None, ...] = ()


class Checkpoint(NamedTuple):
    metadata: CheckpointMetadata
    learner_state: LearnerState


def _parse_metadata(content: dict[str, Any]) -> CheckpointMetadata:
    if "format" not in content:
        return CheckpointMetadata(
            queries=content["queries"],
            evaluations=content["curve"],
            format_1_settings=json.loads(content["same"]),
        )
    if content["format"] != FORMAT_VERSION:
        raise InputError(
            f"it has format {content['format']!r}, not {FORMAT_VERSION}; upgrade patchattack-gym"
        )
    return CheckpointMetadata(**json.loads(content["metadata"]))


def read_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the directory's checkpoint, or None if it has none. No pickled code is run."""
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        return None
    content = read_tensors(path, "checkpoint")
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a checkpoint of train: it holds no dict")
    try:
        return Checkpoint(_parse_metadata(content), content["state"])
    except KeyError as error:
        raise InputError(f"{path} is not a checkpoint of train: it has no key {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"checkpoint {path} cannot be read: {error}") from error


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    with open_atomic(directory / EVALUATIONS_FILE) as file:
        for evaluation in checkpoint.metadata.evaluations:
            file.write(json.dumps(evaluation.to_json_dict()).encode() + b"\n")
    content = {
        "format": FORMAT_VERSION,
        "metadata": json.dumps(checkpoint.metadata.to_json_dict()),
        "state": checkpoint.learner_state,
    }
    with open_atomic(directory / CHECKPOINT_FILE) as file:
        torch.save(content, file)

"""Extracts and checks the matrix of class scores in a model's return value."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from patch_env.errors import InputError

MIN_PROBABILITY = torch.finfo(torch.float32).tiny
"""Replaces a probability of 0, so that its logarithm is finite."""

MIN_LOG_PROBABILITY = math.log(MIN_PROBABILITY)


def extract_scores(output: object, batch_size: int, device: torch.device) -> Tensor:
    """Return float32 [batch, classes] from a tensor, an array, a tuple's first item or `logits`."""
    if not isinstance(output, Tensor):
        output = _unwrap_output(output)
    try:
        scores = torch.as_tensor(output, dtype=torch.float32, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"victim must return logits; got {type(output).__name__}") from error
    if scores.ndim != 2 or scores.shape[0] != batch_size or scores.shape[1] < 2:
        raise InputError(
            f"victim must return logits of shape ({batch_size}, classes), with at least 2 "
            f"classes; got {tuple(scores.shape)}"
        )
    return scores


def _unwrap_output(output: object) -> object:
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and len(output) and getattr(output[0], "ndim", 0) == 2:
        return output[0]
    return output


def require_no_nan(scores: np.ndarray) -> None:
    if np.count_nonzero(np.isnan(scores)):
        raise InputError(
            "victim returned NaN or infinite scores, or probabilities that are out of range; "
            "expected finite logits or valid probabilities"
        )


def create_label_logits(label: int, class_count: int) -> Tensor:
    """Return logits [classes] that give `label` a probability of 1."""
    logits = torch.full((class_count,), MIN_LOG_PROBABILITY)
    logits[label] = 0
    return logits

"""The interface of the image-level scorers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from patch_env.patches import Canvas, Patches


class ScorerOutput(NamedTuple):
    """The logits [batch, classes] of candidates, and the forward passes [batch] that each took."""

    logits: Tensor
    passes: np.ndarray


class Scorer(Protocol):
    """From patched images to logits. It knows no labels or budgets."""

    def score(self, canvases: Sequence[Canvas], patches: Patches) -> ScorerOutput:
        """Score each canvas with its row of `patches`. Gradients reach fills that require them."""

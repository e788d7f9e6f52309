"""The base class of defences that wrap a scorer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from patch_env.patches import Canvas, Patches

Classify = Callable[[Canvas, Patches], Tensor]
"""The wrapped scorer: logits [rows, classes] for one image under each row of patches."""


class DefendedPrediction(NamedTuple):
    label: int
    class_count: int


class Defence(ABC):
    """A defence that queries the wrapped classifier on variants of an image, and returns a label.

    In its methods, `mean_color` is the mean of the classifier's training images, uint8 RGB [3].
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The `defence` argument that selects it."""

    @property
    @abstractmethod
    def certified_area(self) -> float | None:
        """The largest patch that `certify` covers, in percent of the image; None for none."""

    @abstractmethod
    def validate_size(self, size: Sequence[int]) -> None:
        """Raise `InputError` if it cannot defend images of this (height, width)."""

    @abstractmethod
    def predict(self, classify: Classify, canvas: Canvas, mean_color: Tensor) -> DefendedPrediction:
        """Return its prediction for one image."""

    @abstractmethod
    def certify(self, classify: Classify, canvas: Canvas, mean_color: Tensor, label: int) -> bool:
        """Return whether it predicts `label` under every patch of up to `certified_area`."""

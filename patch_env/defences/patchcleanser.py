"""PatchCleanser (Xiang, Mahloujifar and Mittal): two rounds of masking, and its certificate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real

import numpy as np
from torch import Tensor

from patch_env.defences.defence import Classify, Defence, DefendedPrediction
from patch_env.defences.double_masking import MaskPair, Procedure, find_wrong_pair, predict_label
from patch_env.errors import InputError
from patch_env.patches import Canvas, Patches

MASKS_PER_AXIS = 6


def run_procedure[Outcome](
    procedure: Procedure[Outcome], classify: Classify, canvas: Canvas, masks: Patches
) -> Outcome:
    """Answer the requests of `procedure` for the image `canvas`, and return its outcome."""
    # Scorers cache their work by a canvas's identity, so each first mask is painted once.
    first_mask = None
    masked_canvas = canvas
    request = next(procedure)
    while True:
        if request.first_mask != first_mask:
            first_mask = request.first_mask
            masked_canvas = (
                canvas if first_mask is None else canvas.apply_patches(masks[[first_mask]])
            )
        logits = classify(masked_canvas, masks[request.masks.tolist()])
        try:
            request = procedure.send(logits.cpu())
        except StopIteration as stop:
            return stop.value


@dataclass(frozen=True)
class PatchCleanser(Defence):
    """Withstands one square patch of up to `area` percent of the image."""

    area: float = 2

    def __post_init__(self) -> None:
        if not (isinstance(self.area, Real) and 0 < self.area <= 100):
            raise InputError(
                f"patchcleanser's area must be a percentage above 0; got {self.area!r}"
            )

    @property
    def name(self) -> str:
        return f"patchcleanser,area={self.area:g}"

    @property
    def certified_area(self) -> float:
        return self.area

    def validate_size(self, size: Sequence[int]) -> None:
        self.compute_mask_boxes(size)

    def compute_mask_boxes(self, size: Sequence[int]) -> np.ndarray:
        """Return boxes [masks, 4]. At every position, the patch lies wholly under one of them."""
        patch_side = math.ceil(math.sqrt(math.prod(size) * self.area / 100) - 1e-9)
        spans_by_axis = []
        for length in size:
            stride = max(1, math.ceil((length - patch_side + 1) / MASKS_PER_AXIS))
            side = min(length, patch_side + stride - 1)
            starts = (*range(0, length - side, stride), length - side)
            spans_by_axis.append([(start, side) for start in starts])
        if max(map(len, spans_by_axis)) == 1:
            raise InputError(f"the masks of {self.name} would cover the whole image")
        spans = product(*spans_by_axis)
        return np.array([(top, left, height, width) for (top, height), (left, width) in spans])

    def create_masks(self, size: Sequence[int], color: Tensor) -> Patches:
        """Return one mask in each row, as a patch of `color`, uint8 RGB [3]."""
        boxes = self.compute_mask_boxes(size)[:, None]
        return Patches(boxes, color.reshape(1, 1, 3, 1, 1).expand(len(boxes), 1, 3, 1, 1))

    def predict(self, classify: Classify, canvas: Canvas, mean_color: Tensor) -> DefendedPrediction:
        masks = self.create_masks(canvas.pixels.shape[1:], mean_color)
        return run_procedure(predict_label(len(masks)), classify, canvas, masks)

    def find_wrong_pair(
        self, classify: Classify, canvas: Canvas, mean_color: Tensor, label: int
    ) -> MaskPair | None:
        """Return the indices of two masks, which may be equal, that do not give `label`."""
        masks = self.create_masks(canvas.pixels.shape[1:], mean_color)
        return run_procedure(find_wrong_pair(len(masks), label), classify, canvas, masks)

    def certify(self, classify: Classify, canvas: Canvas, mean_color: Tensor, label: int) -> bool:
        """Return whether every pair of masks gives `label`."""
        return self.find_wrong_pair(classify, canvas, mean_color, label) is None

"""PatchCleanser's prediction and certificate for one image, as generators of requests.

A procedure yields the masks that it needs applied, and receives their logits [masks, classes] on
the CPU. Its driver may therefore score one image through a scorer, or many images in one batch.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patch_env.defences.defence import DefendedPrediction
from patch_env.errors import InputError

EARLY_STOP_SPLITS = (4, 12)
"""A round that is likely to stop early is requested in batches that end at these indices."""


class MaskRequest(NamedTuple):
    """The image under `first_mask`, unless that is None, and under each of `masks` in turn."""

    first_mask: int | None
    masks: np.ndarray

    def to_pairs(self) -> np.ndarray:
        """Return mask indices [masks, 2]. A single mask is a pair with itself."""
        first_masks = self.masks if self.first_mask is None else self.first_mask
        return np.stack(np.broadcast_arrays(first_masks, self.masks), 1)


type MaskPair = tuple[int, int]
type Procedure[Outcome] = Generator[MaskRequest, Tensor, Outcome]


def _request_logits(request: MaskRequest) -> Procedure[Tensor]:
    logits = yield request
    # `argmax` would read a row of NaN as a class, and the image could then be certified.
    if logits.log_softmax(1).isnan().any():
        raise InputError("victim returned NaN or infinite scores; expected finite logits")
    return logits


def _split_masks(masks: np.ndarray, splits: Sequence[int]) -> Iterator[np.ndarray]:
    return filter(len, np.split(masks, splits))


def _find_dissenting_mask(
    first_mask: int, second_masks: np.ndarray, label: int, splits: Sequence[int]
) -> Procedure[int | None]:
    """Return the first of `second_masks` that, with `first_mask`, does not give `label`."""
    for masks in _split_masks(second_masks, splits):
        logits = yield from _request_logits(MaskRequest(first_mask, masks))
        if dissenting_masks := masks[logits.argmax(1).numpy() != label].tolist():
            return dissenting_masks[0]
    return None


def predict_label(mask_count: int) -> Procedure[DefendedPrediction]:
    """Return the first minority label that every second mask confirms, else the majority."""
    logits = yield from _request_logits(MaskRequest(None, np.arange(mask_count)))
    class_count = logits.shape[1]
    labels = logits.argmax(1).numpy()
    votes = np.bincount(labels)
    # As in the authors' program, the highest class index wins a tie.
    majority = int(np.flatnonzero(votes == votes.max())[-1])
    # The majority's masks are the likeliest to contradict a minority label, so they go first.
    order = np.argsort(labels != majority, kind="stable")
    for mask in np.flatnonzero(labels != majority).tolist():
        label = int(labels[mask])
        second_masks = order[order != mask]
        if (yield from _find_dissenting_mask(mask, second_masks, label, EARLY_STOP_SPLITS)) is None:
            return DefendedPrediction(label, class_count)
    return DefendedPrediction(majority, class_count)


def find_wrong_pair(mask_count: int, label: int | None) -> Procedure[MaskPair | None]:
    """Return the first pair of masks found not to give `label`. None certifies the image.

    A `label` of None stands for the label under the first mask. If every pair gives that one, it
    is the defence's prediction.
    """
    log_probabilities = []
    for masks in _split_masks(np.arange(mask_count), EARLY_STOP_SPLITS):
        logits = yield from _request_logits(MaskRequest(None, masks))
        labels = logits.argmax(1).numpy()
        label = int(labels[0]) if label is None else label
        if wrong_masks := masks[labels != label].tolist():
            return wrong_masks[0], wrong_masks[0]
        log_probabilities.append(logits.log_softmax(1)[:, label])
    assert label is not None
    # The masks that lower the label's probability the most are the likeliest to fail together.
    order = torch.cat(log_probabilities).argsort(stable=True).numpy()
    for index, mask in enumerate(order.tolist()):
        splits = EARLY_STOP_SPLITS if index == 0 else ()
        second_mask = yield from _find_dissenting_mask(mask, order[index + 1 :], label, splits)
        if second_mask is not None:
            return mask, second_mask
    return None

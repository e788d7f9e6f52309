"""A classifier behind PatchCleanser, as a batched torch module for deployment."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from patch_env.defences.double_masking import Procedure, find_wrong_pair, predict_label
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.device_pool import to_device
from patch_env.errors import InputError, require_count
from patch_env.hardening.masks import paint_masks
from patch_env.inputs.image_batches import (
    ClassBatchLike,
    convert_pixels,
    read_class_batch,
    read_image_batch,
)
from patch_env.patches import to_bytes
from patch_env.torch_state import reset_torch_modes
from patch_env.victims.eval_mode import EvalMode
from patch_env.victims.lookup import VictimLike, as_victim
from patch_env.victims.output_format import convert_to_logits

CPU_BATCH_SIZE = 8
"""Larger batches of activations no longer fit a CPU's caches."""

ACCELERATOR_BATCH_SIZE = 256


class DefendedModel(nn.Module):
    """`victim` behind PatchCleanser. Its labels are those of `defence="patchcleanser"`.

    It holds a copy of the victim's weights, and always runs them in eval mode. Images are
    [batch, 3, height, width]: RGB floats in [0, 1], which are rounded to 8 bits, or uint8.

    Args:
        victim: a name, a module from such floats to scores, or a `Victim`.
        area: of the largest square patch that a certificate covers, in percent of the image.
            By default 2, or the victim's own if it is behind PatchCleanser already.
        batch_size: the maximum number of masked images in one forward pass.
    """

    def __init__(
        self, victim: VictimLike, area: float | None = None, batch_size: int | None = None
    ) -> None:
        super().__init__()
        loaded = as_victim(victim)
        self.defence = PatchCleanser((loaded.certified_area or 2) if area is None else area)
        if loaded.defence not in (None, self.defence):
            raise InputError(f"area={area!r} differs from that of the victim {loaded.name}")
        batch_size = loaded.batch_limit if batch_size is None else batch_size
        self.batch_size = None if batch_size is None else require_count("batch_size", batch_size)
        description = loaded.probe()
        self.classes = description.classes
        self._output_format = description.output_format
        self._is_random = description.is_random
        self._mask_color = loaded.mean_color
        self._filters = loaded.filters
        model = loaded.network.model
        # `to` and `half` must not change the caller's module. A function has nothing to copy.
        shared_objects = {} if isinstance(model, nn.Module) else {id(model): model}
        self.network = copy.deepcopy(loaded.network, shared_objects).requires_grad_(False).eval()

    def extra_repr(self) -> str:
        return self.defence.name

    def forward(self, images: Tensor) -> Tensor:
        """Return the defence's labels, int64 [batch], on the device of `images`."""
        images = read_image_batch(images)
        predictions = self._run_procedures(images, [predict_label] * len(images))
        labels = [prediction.label for prediction in predictions]
        return torch.tensor(labels, dtype=torch.int64, device=images.device)

    def certify(self, images: Tensor, labels: ClassBatchLike = None) -> Tensor:
        """Return bool [batch]: whether `forward` gives the label under every patch of `area`.

        Work on an image stops at its first wrong pair of masks. A random victim is never certified.

        Args:
            labels: indices or names. By default, the labels that `forward` gives.
        """
        images = read_image_batch(images)
        indices = [
            None if label is None else self.classes.get_index(label, "labels")
            for label in read_class_batch("labels", labels, len(images))
        ]
        if self._is_random:
            return torch.zeros(len(images), dtype=torch.bool, device=images.device)
        factories = [partial(find_wrong_pair, label=index) for index in indices]
        is_certified = [pair is None for pair in self._run_procedures(images, factories)]
        return torch.tensor(is_certified, dtype=torch.bool, device=images.device)

    @reset_torch_modes(gradients=False)
    def _run_procedures[Outcome](
        self, images: Tensor, factories: Sequence[Callable[[int], Procedure[Outcome]]]
    ) -> list[Outcome]:
        """Run one procedure for each image, and score their requests together in each round."""
        pixels = to_bytes(images.float()) if images.is_floating_point() else images
        pixels = pixels.to(self.network.mean.device)
        boxes = self.defence.compute_mask_boxes(pixels.shape[2:])
        procedures = [create_procedure(len(boxes)) for create_procedure in factories]
        requests = dict(enumerate(map(next, procedures)))
        outcomes: dict[int, Outcome] = {}
        while requests:
            counts = [len(request.masks) for request in requests.values()]
            rows = np.repeat(list(requests), counts)
            pairs = np.concatenate([request.to_pairs() for request in requests.values()])
            logits = self._compute_masked_logits(pixels, rows, boxes[pairs])
            for row, row_logits in zip(list(requests), logits.split(counts), strict=True):
                try:
                    requests[row] = procedures[row].send(row_logits)
                except StopIteration as stop:
                    outcomes[row] = stop.value
                    del requests[row]
        return [outcomes[row] for row in range(len(procedures))]

    def _compute_masked_logits(self, pixels: Tensor, rows: np.ndarray, boxes: np.ndarray) -> Tensor:
        """Return CPU logits [rows, classes] of `pixels[rows]` under `boxes` [rows, 2, 4]."""
        device = pixels.device
        batch_size = self.batch_size or (
            CPU_BATCH_SIZE if pixels.is_cpu else ACCELERATOR_BATCH_SIZE
        )
        functions = [
            image_filter.function for image_filter in self._filters if image_filter.is_user_defined
        ]
        logits = []
        with EvalMode([self.network.model, *functions], device):
            for start in range(0, len(rows), batch_size):
                batch = slice(start, start + batch_size)
                masked = pixels.index_select(0, to_device(rows[batch], device))
                masked = paint_masks(masked, boxes[batch], self._mask_color)
                logits.append(self._compute_logits(convert_pixels(masked, torch.float32)))
        return torch.cat(logits).cpu()

    def _compute_logits(self, images: Tensor) -> Tensor:
        for image_filter in self._filters:
            images = image_filter(images)
        output = self.network.call_model(images.to(self.network.mean.dtype))
        return convert_to_logits(
            output, self._output_format, len(images), self.classes, images.device
        )

"""The recipes, each of which chooses the masks of a batch of training images."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patch_env.errors import InputError
from patch_env.hardening.masks import paint_masks, sample_cutout_masks, sample_defence_masks
from patch_env.hardening.settings import RecipeName
from patch_env.hardening.trainable import TrainableModel
from patch_env.patches import to_unit
from patch_env.victims.gradcam import compute_grad_cam
from patch_env.victims.victim import Victim

GUIDANCE_STRENGTH = 1.5
"""A mask's log-probability rises by this for each standard deviation of the evidence under it."""


class Recipe(ABC):
    """Chooses the masks under which `model` is trained.

    Args:
        initial_victim: the model before fine-tuning.
        boxes: the defence's masks [masks, 4].
    """

    def __init__(self, initial_victim: Victim, model: TrainableModel, boxes: np.ndarray) -> None:
        self._initial_victim = initial_victim
        self._model = model
        self._boxes = boxes

    @abstractmethod
    def choose_masks(
        self, indices: np.ndarray, pixels: Tensor, labels: Tensor, generator: torch.Generator
    ) -> np.ndarray:
        """Return boxes [batch, masks, 4] for the training images at `indices`.

        Args:
            pixels: those images, uint8 [batch, 3, height, width], on the CPU.
            labels: [batch], on the model's device.
        """


class NoMasks(Recipe):
    """Plain fine-tuning, as a control."""

    def choose_masks(
        self, indices: np.ndarray, pixels: Tensor, labels: Tensor, generator: torch.Generator
    ) -> np.ndarray:
        return np.zeros((len(pixels), 0, 4), np.int64)


class Cutout(Recipe):
    """Two large random masks, as in PatchCleanser's paper."""

    def choose_masks(
        self, indices: np.ndarray, pixels: Tensor, labels: Tensor, generator: torch.Generator
    ) -> np.ndarray:
        return sample_cutout_masks(len(pixels), pixels.shape[2:], generator)


class GreedyCutout(Recipe):
    """The defence's mask with the highest loss, then the highest with that one: 72 passes."""

    @torch.no_grad()
    def choose_masks(
        self, indices: np.ndarray, pixels: Tensor, labels: Tensor, generator: torch.Generator
    ) -> np.ndarray:
        color = self._initial_victim.mean_color
        chosen = np.zeros((len(pixels), 2, 4), np.int64)
        for slot in range(2):
            losses = []
            for box in self._boxes:
                chosen[:, slot] = box
                logits = self._model.compute_logits(paint_masks(pixels.clone(), chosen, color))
                losses.append(functional.cross_entropy(logits, labels, reduction="none"))
            chosen[:, slot] = self._boxes[torch.stack(losses).argmax(0).tolist()]
        return chosen


class GuidedMasks(Recipe):
    """The defence's masks, drawn mostly where the initial model's Grad-CAM map is high.

    Those are the masks that change its prediction, and an image costs one pass in all to find them.
    A model without a feature map gets uniform draws.
    """

    def __init__(self, initial_victim: Victim, model: TrainableModel, boxes: np.ndarray) -> None:
        super().__init__(initial_victim, model, boxes)
        self._weights_by_index: dict[int, Tensor] = {}
        self._has_feature_map = True

    def choose_masks(
        self, indices: np.ndarray, pixels: Tensor, labels: Tensor, generator: torch.Generator
    ) -> np.ndarray:
        is_new = np.array([index not in self._weights_by_index for index in indices.tolist()])
        if is_new.any():
            new_weights = self._compute_weights(pixels[np.flatnonzero(is_new).tolist()])
            self._weights_by_index.update(zip(indices[is_new].tolist(), new_weights, strict=True))
        weights = torch.stack([self._weights_by_index[index] for index in indices.tolist()])
        return sample_defence_masks(self._boxes, weights, generator)

    def _compute_weights(self, pixels: Tensor) -> Tensor:
        """Return each mask's probability [batch, masks]."""
        maps = self._compute_evidence_maps(pixels)
        maps = functional.interpolate(maps[:, None], pixels.shape[2:])[:, 0]
        evidence = torch.stack(
            [
                maps[:, top : top + height, left : left + width].mean((1, 2))
                for top, left, height, width in self._boxes.tolist()
            ],
            1,
        )
        scores = functional.layer_norm(evidence, evidence.shape[1:], eps=1e-20)
        return (GUIDANCE_STRENGTH * scores).softmax(1)

    def _compute_evidence_maps(self, pixels: Tensor) -> Tensor:
        """Return maps [batch, rows, columns] on the CPU, at the feature map's resolution."""
        if self._has_feature_map:
            images = to_unit(self._model.convert_layout(pixels))
            try:
                maps, _ = compute_grad_cam(self._initial_victim, images)
                return maps.cpu()
            except InputError:
                self._has_feature_map = False
        return torch.zeros(len(pixels), 1, 1)


RECIPES: dict[RecipeName, type[Recipe]] = {
    "guided": GuidedMasks,
    "cutout": Cutout,
    "greedy": GreedyCutout,
    "none": NoMasks,
}

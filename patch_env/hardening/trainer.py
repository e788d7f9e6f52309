"""The training step. Its batch, masks and rate depend only on its index, so a resume is exact."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.errors import InputError
from patch_env.hardening.labelled_images import LabelledImages
from patch_env.hardening.masks import paint_masks
from patch_env.hardening.recipes import RECIPES
from patch_env.hardening.settings import HardeningSettings
from patch_env.hardening.trainable import TrainableModel, copy_weights, get_module
from patch_env.victims.victim import Victim

WARMUP_FRACTION = 0.15

type TrainerState = dict[str, Any]


class Trainer:
    """Fine-tunes a copy of `initial_victim` on masked `images`, with cross-entropy and Adam."""

    def __init__(
        self, initial_victim: Victim, images: LabelledImages, settings: HardeningSettings
    ) -> None:
        sample_pixels = images.load_batch(np.arange(2))
        boxes = PatchCleanser(settings.area).compute_mask_boxes(sample_pixels.shape[2:])
        self.model = TrainableModel(initial_victim, sample_pixels)
        self.peak_rate = settings.learning_rate or self.model.compute_default_learning_rate()
        self._steps_per_epoch = math.ceil(len(images) / settings.batch_size)
        self.step_count = settings.epochs * self._steps_per_epoch
        self._recipe = RECIPES[settings.recipe](initial_victim, self.model, boxes)
        self._optimizer = torch.optim.Adam(self.model.parameters)
        self._images = images
        self._settings = settings
        self._batches_by_epoch: dict[int, list[np.ndarray]] = {}

    def get_state(self) -> TrainerState:
        return {
            "weights": copy_weights(self.model.victim),
            "optimizer": self._optimizer.state_dict(),
        }

    def restore_state(self, state: TrainerState) -> None:
        get_module(self.model.victim).load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])

    def compute_learning_rate(self, step: int) -> float:
        """Return a linear warm-up, then a cosine decay."""
        progress = (step + 0.5) / self.step_count
        if progress < WARMUP_FRACTION:
            return self.peak_rate * progress / WARMUP_FRACTION
        decay_progress = (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION)
        return self.peak_rate * (1 + math.cos(math.pi * decay_progress)) / 2

    def _get_batch_indices(self, step: int) -> np.ndarray:
        epoch, batch_index = divmod(step, self._steps_per_epoch)
        if epoch not in self._batches_by_epoch:
            rng = np.random.default_rng([self._settings.seed, epoch])
            order = rng.permutation(len(self._images))
            self._batches_by_epoch = {epoch: np.array_split(order, self._steps_per_epoch)}
        return self._batches_by_epoch[epoch][batch_index]

    def run_step(self, step: int) -> float:
        """Update the weights on the batch of `step`, counted from 0, and return its loss."""
        victim = self.model.victim
        seeds = np.random.SeedSequence(self._settings.seed, spawn_key=[step])
        generator = torch.Generator().manual_seed(int(seeds.generate_state(1)[0]))
        indices = self._get_batch_indices(step)
        pixels = self._images.load_batch(indices)
        labels = torch.from_numpy(self._images.labels[indices]).to(victim.device)

        boxes = self._recipe.choose_masks(indices, pixels, labels, generator)
        pixels = paint_masks(pixels, boxes, victim.mean_color)
        if self._settings.flip:
            is_flipped = torch.rand(len(pixels), generator=generator) < 0.5
            pixels[is_flipped] = pixels[is_flipped].flip(3)

        loss = functional.cross_entropy(self.model.compute_logits(pixels), labels)
        if not loss.isfinite():
            raise InputError(
                f"the loss is {loss.item()} at step {step}: pass a --learning-rate below "
                f"{self.peak_rate:.2g}, and a new --out directory"
            )
        self._optimizer.zero_grad()
        loss.backward()
        for group in self._optimizer.param_groups:
            group["lr"] = self.compute_learning_rate(step)
        self._optimizer.step()
        return loss.item()

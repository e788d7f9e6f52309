"""Universal patches: one for each class, trained over many images and positions."""

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
from pydantic import PositiveInt, SkipValidation
from torch import Tensor
from torch.nn import functional

from patch_env.dictionary.builder import Builder, BuilderSettings, TextureBatch
from patch_env.dictionary.class_images import iterate_shuffled_batches
from patch_env.dictionary.optimiser import NormalisedPixels, PatchOptimiser
from patch_env.dictionary.scenes import Jitter, paste_textures
from patch_env.identity.hashes import hash_tasks
from patch_env.inputs.files import PathLike
from patch_env.inputs.tasks import read_tasks
from patch_env.spaces.manifest import Manifest
from patch_env.spaces.space import compute_square_side
from patch_env.victims.lookup import VictimLike, as_victim
from patch_env.victims.zoo import IMAGENET_MEAN, IMAGENET_STD, PAPER_SURROGATE_MODEL

# LaVAN stops once this many consecutive images reach this target probability.
LAVAN_IMAGE_COUNT = 30
LAVAN_MIN_PROBABILITY = 0.9


class AdvPatchSettings(BuilderSettings):
    """The settings of `AdvPatchBuilder`.

    Attributes:
        images: a directory or task list of training images, of any classes.
        area: the patch's fraction of the image.
    """

    images: SkipValidation[PathLike]
    source: SkipValidation[VictimLike] = PAPER_SURROGATE_MODEL
    area: float = 0.09
    steps: PositiveInt = 500


class LavanSettings(AdvPatchSettings):
    source: SkipValidation[VictimLike] = "resnet50"
    area: float = 0.02
    steps: PositiveInt = 2000


class AdvPatchBuilder(Builder):
    """The paper's Appendix E: SGD on the cross-entropy, under random scaling and rotation."""

    settings_type = AdvPatchSettings
    method = "advpatch"
    optimiser_type: type[torch.optim.SGD | torch.optim.Adam] = torch.optim.SGD
    learning_rate = 10.0
    batch_size = 16
    jitter = Jitter(scale=0.1, angle=math.radians(22.5))

    def __init__(self, settings: AdvPatchSettings) -> None:
        self._settings = settings
        self._tasks = read_tasks(settings.images)
        self._source = as_victim(settings.source, settings.device).create_snapshot()
        self._side = compute_square_side(settings.area, self._source.size, "area")
        self.sources = [self._source]
        self.classes = self._source.resolve_classes()
        self.manifest = Manifest(
            method=self.method,
            count=1,
            size=(self._side, self._side),
            classes=self.classes.identity,
            sources={self._source.name: self._source.architecture},
            settings={"area": settings.area, "steps": settings.steps, "seed": settings.seed},
        )

    @cached_property
    def _images_sha256(self) -> str:
        return hash_tasks(self._tasks)

    def hash_class_inputs(self, class_index: int) -> str:
        return self._images_sha256

    def _has_converged(self, min_probabilities: list[float]) -> bool:
        """`min_probabilities` has the lowest target probability in each batch so far."""
        return False

    def create_textures(self, batch: TextureBatch) -> Iterator[Tensor]:
        ((class_index, _),) = batch.texture_ids
        device = self._source.device
        image_rng = np.random.default_rng([self._settings.seed, class_index])
        jitter_rng = torch.Generator(device).manual_seed(int(image_rng.integers(2**63)))
        image_batches = iterate_shuffled_batches(
            self._tasks, self._source.size, self.batch_size, image_rng
        )
        targets = torch.full([self.batch_size], class_index, device=device)
        sides = torch.full([self.batch_size], float(self._side), device=device)
        min_probabilities = []

        def compute_loss(images: Tensor, patch: Tensor) -> Tensor:
            patches = patch.repeat_interleave(self.batch_size, 0)
            scenes = paste_textures(patches, sides, images.to(device), self.jitter, jitter_rng)
            logits = self._source.logits(scenes)
            losses = functional.cross_entropy(logits, targets, reduction="none")
            min_probabilities.append(math.exp(-losses.max().item()))
            return losses.mean()

        mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)[..., None, None]
        zeros = torch.zeros(1, 3, self._side, self._side, device=device)
        optimiser = PatchOptimiser(NormalisedPixels(zeros, mean, std), self.optimiser_type)
        for _ in range(self._settings.steps):
            optimiser.step(partial(compute_loss, next(image_batches)), self.learning_rate)
            batch.report_progress(1 / self._settings.steps)
            if self._has_converged(min_probabilities):
                break
        yield optimiser.patches.render()[0]


class LavanBuilder(AdvPatchBuilder):
    """LaVAN's transferable patch: trained on the victim itself, and never scaled or rotated."""

    settings_type = LavanSettings
    method = "lavan"
    optimiser_type = torch.optim.Adam
    learning_rate = 0.2
    batch_size = 2
    jitter = Jitter()

    def _has_converged(self, min_probabilities: list[float]) -> bool:
        batch_count = math.ceil(LAVAN_IMAGE_COUNT / self.batch_size)
        if len(min_probabilities) < batch_count:
            return False
        return min(min_probabilities[-batch_count:]) >= LAVAN_MIN_PROBABILITY

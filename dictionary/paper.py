"""The paper's builder: Grad-CAM masks, Gram embeddings, k-means, and a texture for each cluster."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt, SkipValidation
from torch import Tensor

from patch_env.dictionary.builder import Builder, BuilderSettings, TextureBatch, TextureCount
from patch_env.dictionary.class_images import group_by_class, load_resized_images
from patch_env.dictionary.clustering import cluster_embeddings
from patch_env.dictionary.gram import Embedding, GramExtractor, GramLayers
from patch_env.dictionary.synthesis import DEFAULT_STEP_COUNTS, Schedule, synthesise_texture
from patch_env.errors import InputError
from patch_env.identity.hashes import hash_tasks
from patch_env.inputs.files import PathLike
from patch_env.spaces.manifest import Manifest
from patch_env.victims.lookup import VictimLike, as_victim
from patch_env.victims.zoo import PAPER_SURROGATE_MODEL

_logger = logging.getLogger(__name__)


class PaperSettings(BuilderSettings):
    """The settings of `PaperBuilder`.

    Attributes:
        images: a directory with a subdirectory for each class, or a task list.
        source: a VGG13, VGG16 or VGG19.
        victim: whose classes the labels of `images` refer to. By default the VGG's.
        size: the textures' side in pixels. Below 16, the VGG's last block has no position.
        steps: for each texture. The default depends on `optimiser`.
    """

    images: SkipValidation[PathLike]
    source: SkipValidation[VictimLike] = PAPER_SURROGATE_MODEL
    victim: SkipValidation[VictimLike | None] = None
    count: TextureCount = 30
    size: Annotated[int, Field(ge=16, le=1024)] = 224
    layers: GramLayers = "program"
    optimiser: Schedule = "annealed"
    steps: PositiveInt | None = None


class PaperBuilder(Builder):
    """Synthesises textures whose VGG statistics match the salient regions of a class's images."""

    settings_type = PaperSettings

    def __init__(self, settings: PaperSettings) -> None:
        self._settings = settings
        self._step_count = settings.steps or DEFAULT_STEP_COUNTS[settings.optimiser]
        self._extractor = GramExtractor(
            as_victim(settings.source, settings.device), settings.layers
        )
        self._vgg = self._extractor.vgg
        self.sources = [self._vgg]
        victim = (
            self._vgg if settings.victim is None else as_victim(settings.victim, settings.device)
        )
        self.classes = victim.resolve_classes()
        self._class_tasks = group_by_class(settings.images, self.classes)
        self.manifest = Manifest(
            method="paper",
            count=settings.count,
            size=(settings.size, settings.size),
            classes=self.classes.identity,
            sources={self._vgg.name: self._vgg.architecture},
            settings={
                "layers": settings.layers,
                "optimiser": settings.optimiser,
                "steps": self._step_count,
                "seed": settings.seed,
            },
        )

    def list_input_classes(self) -> list[int]:
        return list(self._class_tasks)

    def hash_class_inputs(self, class_index: int) -> str | None:
        tasks = self._class_tasks.get(class_index)
        return hash_tasks(tasks) if tasks else None

    def _compute_centroids(self, class_index: int) -> list[Embedding]:
        """Cluster the embeddings of a class's images, without those that the VGG misclassifies."""
        tasks = self._class_tasks.get(class_index, [])
        has_vgg_classes = self._vgg.resolve_classes().identity == self.classes.identity
        images = load_resized_images(tasks, self._vgg.size)
        embeddings = (
            embedding
            for embedding, prediction in map(self._extractor.embed_image, images)
            if prediction == class_index or not has_vgg_classes
        )
        centroids = cluster_embeddings(embeddings, len(tasks), self.manifest.count)
        if not centroids:
            raise InputError(
                f"images must hold a readable image of {self.classes.get_name(class_index)} "
                f"({class_index}) that {self._vgg.name} classifies correctly; "
                f"none of {len(tasks)} is"
            )
        if len(centroids) < self.manifest.count:
            message = "class %d has too few usable images: its %d textures share %d clusters"
            _logger.warning(message, class_index, self.manifest.count, len(centroids))
        return [[matrix.to(self._vgg.device) for matrix in centroid] for centroid in centroids]

    def create_textures(self, batch: TextureBatch) -> Iterator[Tensor]:
        class_index, _ = batch.texture_ids[0]
        centroids = self._compute_centroids(class_index)

        def compute_loss(target: Embedding, texture: Tensor) -> Tensor:
            batch.report_progress(1 / self._step_count)
            return self._extractor.compute_loss(texture, target)

        for _, texture_index in batch.texture_ids:
            yield synthesise_texture(
                self._vgg,
                partial(compute_loss, centroids[texture_index % len(centroids)]),
                self._settings.size,
                self._settings.optimiser,
                self._step_count,
                np.random.default_rng([self._settings.seed, class_index, texture_index]),
            )

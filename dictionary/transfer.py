"""Textures without class images: optimised on surrogate models to transfer to an unseen victim."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt, SkipValidation
from torch import Tensor

from patch_env.dictionary.builder import Builder, BuilderSettings, TextureBatch, TextureCount
from patch_env.dictionary.checkpoint import BatchState, load_checkpoint, save_checkpoint
from patch_env.dictionary.optimiser import LossFunction
from patch_env.dictionary.scenes import Jitter, paste_textures
from patch_env.dictionary.surrogate import DEFAULT_SOURCES, Surrogate, compute_target_margins
from patch_env.errors import InputError
from patch_env.inputs.images import ResizeConfig, get_sample_image_path, open_image, to_pixels
from patch_env.patches import to_unit
from patch_env.spaces.dictionary import TextureId
from patch_env.spaces.manifest import Manifest
from patch_env.victims.lookup import VictimLike, as_victim

SCENES_PER_TEXTURE = 2
"""In each step."""

REFERENCE_IMAGE_SIDE = 224
MIN_TEXTURE_SIDE = 8
MIN_SCENE_SIDE = 96
STEPS_PER_CHECKPOINT = 25
ACCELERATOR_CLASSES_PER_BATCH = 32

_BACKGROUND_IMAGES = ("astronaut.png", "rocket.jpg", "motorcycle_left.png", "camera.png")


class TransferSettings(BuilderSettings):
    """The settings of `TransferBuilder`.

    Attributes:
        sources: models with the same classes. Step i uses `sources[i % len(sources)]`. A module
            needs `Victim(size=...)` unless it takes 224 pixels.
    """

    sources: Annotated[tuple[SkipValidation[VictimLike], ...], Field(min_length=1)] = (
        DEFAULT_SOURCES
    )
    count: TextureCount = 8
    steps: PositiveInt = 252


class TransferBuilder(Builder):
    """Maximises each texture's class margin in small, randomly transformed scenes.

    Sides are in pixels at `REFERENCE_IMAGE_SIDE`, and scale with the first source's input size.

    Attributes:
        patch_sides: texture i of a class is trained at `patch_sides[i % len(patch_sides)]`.
        device: the first source's. The textures are optimised there.
        surrogates: one for each entry of `settings.sources`.
        backgrounds: uint8 [count, 3, height, width], from which scenes are cropped.
    """

    settings_type = TransferSettings
    method = "transfer"
    learning_rate = 0.05
    jitter = Jitter(scale=0.1, angle=0.1, crop=0.92, color=0.05)
    texture_side = 48
    scene_side = 96
    patch_sides: tuple[int, ...] = (44, 44, 34, 38)

    def __init__(self, settings: TransferSettings) -> None:
        self._settings = settings
        # A source may be listed several times, and is loaded once.
        keys = [model if isinstance(model, str) else id(model) for model in settings.sources]
        sources = {
            key: as_victim(model, settings.device).create_snapshot()
            for key, model in dict(zip(keys, settings.sources, strict=True)).items()
        }
        surrogates = {key: Surrogate(source) for key, source in sources.items()}
        self.sources = list(sources.values())
        self.surrogates = [surrogates[key] for key in keys]
        self.classes = self.sources[0].classes
        if any(source.classes.identity != self.classes.identity for source in self.sources):
            raise InputError("sources must all have the same classes")
        self.device = self.sources[0].device
        self.classes_per_batch = 1 if self.device.type == "cpu" else ACCELERATOR_CLASSES_PER_BATCH

        image_size = self.sources[0].size
        self._scale = math.sqrt(math.prod(image_size)) / REFERENCE_IMAGE_SIDE
        self._side = max(MIN_TEXTURE_SIDE, round(self.texture_side * self._scale))
        self._scene_size = self._choose_scene_size(image_size)
        images = (
            ResizeConfig(image_size)(open_image(path))
            for path in map(get_sample_image_path, _BACKGROUND_IMAGES)
        )
        self.backgrounds = torch.stack([to_pixels(image) for image in images]).to(self.device)
        self.manifest = Manifest(
            method=self.method,
            count=settings.count,
            size=(self._side, self._side),
            crop=self.jitter.crop,
            classes=self.classes.identity,
            sources={source.name: source.architecture for source in self.sources},
            settings={
                "steps": settings.steps,
                "seed": settings.seed,
                "learning_rate": self.learning_rate,
                "sides": list(self.patch_sides),
                "views": SCENES_PER_TEXTURE,
                "scene": self._scene_size[0],
                "turns": [sources[key].name for key in keys],
                **self.jitter.to_json_dict(),
            },
        )

    def _choose_scene_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Prefer a scene little larger than the patch: it is cheaper, and transfers better."""
        side = round(self.scene_side * self._scale)
        is_supported = side >= MIN_SCENE_SIDE and all(
            surrogate.supports_size((side, side)) for surrogate in set(self.surrogates)
        )
        return (side, side) if is_supported else image_size

    def create_textures(self, batch: TextureBatch) -> Iterator[Tensor]:
        state = load_checkpoint(batch, self._side, self.device)
        if state is None:
            state = self.create_initial_state(batch.texture_ids)
        optimiser = state.optimiser
        compute_loss = self._create_loss_function(state)
        total_steps = self._settings.steps
        progress_per_step = len(batch.texture_ids) / total_steps

        batch.report_progress(progress_per_step * optimiser.step_count)
        while optimiser.step_count < total_steps:
            # Constant for the first half of the steps, then linear to zero.
            decay = min(1, 2 - 2 * optimiser.step_count / total_steps)
            optimiser.step(compute_loss, self.learning_rate * decay)
            is_finished = optimiser.step_count == total_steps
            if is_finished or optimiser.step_count % STEPS_PER_CHECKPOINT == 0:
                save_checkpoint(state, batch.checkpoint_path)
            batch.report_progress(progress_per_step)
        # A checkpoint may also hold textures that were written before the interruption.
        textures = dict(zip(state.texture_ids, optimiser.patches.render().detach(), strict=True))
        return (textures[texture_id] for texture_id in batch.texture_ids)

    def create_initial_state(self, texture_ids: list[TextureId]) -> BatchState:
        seed = np.random.default_rng([self._settings.seed, *texture_ids[0]]).integers(2**63)
        rng = torch.Generator(self.device).manual_seed(int(seed))
        return BatchState(texture_ids, self._side, rng)

    def _create_loss_function(self, state: BatchState) -> LossFunction:
        """Return the negated sum of the margins over new scenes, on the step's surrogate."""
        class_indices, texture_indices = zip(*state.texture_ids, strict=True)
        sides = [self.patch_sides[i % len(self.patch_sides)] * self._scale for i in texture_indices]
        scene_targets, scene_sides = (
            torch.tensor(values, device=self.device).repeat_interleave(SCENES_PER_TEXTURE)
            for values in (class_indices, sides)
        )

        def compute_loss(textures: Tensor) -> Tensor:
            patches = textures.repeat_interleave(SCENES_PER_TEXTURE, 0)
            backgrounds, background_indices = self._sample_backgrounds(len(patches), state.rng)
            scenes = paste_textures(patches, scene_sides, backgrounds, self.jitter, state.rng)
            surrogate = self.surrogates[state.optimiser.step_count % len(self.surrogates)]
            logits = surrogate.compute_logits(scenes, state.rng)
            return -self.compute_margins(logits, scene_targets, background_indices).sum()

        return compute_loss

    def compute_margins(
        self, logits: Tensor, targets: Tensor, background_indices: Tensor
    ) -> Tensor:
        """Return [scenes]: the values that the textures are optimised to raise."""
        return compute_target_margins(logits, targets)

    def _sample_backgrounds(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return random, tinted crops of `backgrounds` in [0, 1], and each one's image index."""
        height, width = self._scene_size
        crops = self.backgrounds.unfold(2, height, 1).unfold(3, width, 1)
        image_count, _, top_count, left_count, *_ = crops.shape
        image_indices, tops, lefts = (
            torch.randint(limit, (count,), generator=rng, device=self.device)
            for limit in (image_count, top_count, left_count)
        )
        noise = torch.rand(count, 4, 1, 1, generator=rng, device=self.device) * 2 - 1
        gain, tint = noise.split([1, 3], 1)
        tinted = to_unit(crops[image_indices, :, tops, lefts]) * (1 + 0.3 * gain) + 0.1 * tint
        return tinted.clamp(0, 1), image_indices

"""Squares cropped from a dictionary's textures (Eq. 9)."""

import zlib

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patch_env.boxes import create_squares
from patch_env.errors import InputError
from patch_env.inputs.class_files import ClassMapLike, read_class_map
from patch_env.inputs.classes import ClassLike, get_imagenet_classes
from patch_env.objective import UNTARGETED, Goal
from patch_env.patches import Patches
from patch_env.spaces.dictionary import Dictionary, TextureId
from patch_env.spaces.image_banks import ImageBanks
from patch_env.spaces.space import Fields, PatchRecord, PatchSpace, SpaceIdentity
from patch_env.task_set import TaskSet

TextureIds = tuple[TextureId, ...]
"""The texture that each value of an action's `texture` field selects."""


class TextureSpace(PatchSpace):
    """The top-left (row, column) in the image, a texture, and the top-left of the crop in it."""

    name = "texture"
    fields = Fields(place=2, texture=1, crop=2)

    def __init__(
        self,
        task_set: TaskSet,
        side: int,
        dictionary: Dictionary,
        texture_class: ClassLike | None,
        pool_seed: int,
        class_map: ClassMapLike | None = None,
    ) -> None:
        self.side = side
        self.device = task_set.device
        self.dictionary = dictionary
        self._class_map = None if class_map is None else read_class_map(class_map, task_set.classes)
        texture_classes = task_set.classes if class_map is None else get_imagenet_classes()
        uses_pool = not task_set.targeted and texture_class is None
        dictionary.require_classes(texture_classes, uses_pool)
        self._has_victim_classes = dictionary.matches_classes(task_set.classes)
        self._texture_class = None
        if texture_class is not None:
            self._texture_class = texture_classes.get_index(texture_class, "texture_class")

        manifest = dictionary.manifest
        height, width = (round(side / manifest.crop),) * 2 if manifest.crop else manifest.size
        if side > min(height, width):
            raise InputError(
                f"patch_area makes a patch of {side} px, which must fit in the textures of "
                f"dictionary {dictionary.name}: {width} x {height}"
            )
        self._texture_size = (height, width)
        self._pool, self._substitutes = dictionary.draw_pool(pool_seed) if uses_pool else ([], [])
        self._texture_count = len(self._pool) if uses_pool else manifest.count
        position_counts = (length - side + 1 for length in task_set.size)
        self.sizes = (*position_counts, self._texture_count, height - side + 1, width - side + 1)
        self._banks = ImageBanks(
            self._select_textures,
            self._load_textures,
            task_set.classes.count,
            (self._texture_count, 3, height, width),
            (side, side),
        )

    def _select_textures(self, goal: Goal) -> TextureIds:
        label, target = goal
        skip_reason = self.find_skip_reason(goal)
        if skip_reason == "target_not_mapped":
            raise InputError(f"class_map has no line for the target, class {target}")
        if skip_reason:
            raise InputError(f"texture_class must differ from the label, {label}, when untargeted")
        class_index = self._texture_class
        if class_index is None:
            class_index = (self._class_map or {}).get(target, target)
        if class_index == UNTARGETED:
            return self._select_pool(label)
        return tuple((class_index, number) for number in range(self._texture_count))

    def _select_pool(self, label: int) -> TextureIds:
        """Replace only the label's own textures, so the others mean the same in every task."""
        if not self._has_victim_classes:
            return tuple(self._pool)
        substitutes = (texture for texture in self._substitutes if texture[0] != label)
        pool = [
            next(substitutes, texture) if texture[0] == label else texture for texture in self._pool
        ]
        if not pool or any(class_index == label for class_index, _ in pool):
            raise InputError(
                f"dictionary {self.dictionary.name} must have another class than the label, "
                f"{label}, for an untargeted attack"
            )
        return tuple(pool)

    def _load_textures(self, texture_ids: TextureIds) -> Tensor:
        textures = torch.stack(self.dictionary.select_textures(texture_ids))
        if textures.shape[2:] == self._texture_size:
            return textures
        resized = functional.interpolate(
            textures.float(), self._texture_size, mode="bicubic", antialias=True
        )
        return resized.round().clamp(0, 255).byte()

    def get_textures(self, goal: Goal) -> Tensor:
        """Return uint8 [count, 3, height, width]: the textures that actions for `goal` select."""
        return self._banks.get(goal)

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        boxes = create_squares(actions[..., self.fields.place], self.side)
        texture, top, left = actions[..., self.fields.texture.start :].transpose(2, 0, 1)
        fills = self._banks.crop(np.asarray(goals), texture, top, left, self.device)
        return Patches(boxes, fills, actions)

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        class_index, number = self._select_textures(goal)[action[self.fields.texture.start]]
        return {"texture_class": class_index, "texture": number, "crop": action[self.fields.crop]}

    def get_identity(self) -> SpaceIdentity:
        # Stored policies hold this checksum, so its input text must never change.
        manifest_text = self.dictionary.manifest.format_identity()
        description = f"({manifest_text}, {self._texture_class!r}, {self._pool!r})"
        checksum = zlib.crc32(description.encode())
        return super().get_identity() | {"textures": checksum, "dictionary": self.dictionary.sha256}

    def find_skip_reason(self, goal: Goal) -> str | None:
        if self._class_map is not None:
            is_mapped = goal.target in (UNTARGETED, *self._class_map)
            return None if is_mapped or self._texture_class is not None else "target_not_mapped"
        return "label_is_texture_class" if goal == (self._texture_class, UNTARGETED) else None

    def prepare(self, goal: Goal) -> None:
        self._banks.get(goal)

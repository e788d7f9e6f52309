"""Texture dictionaries, and their format on disk: `<class index>/<texture index>.png`."""

import hashlib
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from patch_env.errors import InputError
from patch_env.inputs.classes import Classes
from patch_env.inputs.files import Json, PathLike
from patch_env.inputs.images import list_image_files, open_image, save_png, to_pil, to_pixels
from patch_env.spaces.manifest import MANIFEST_FILE, Manifest, read_manifest

MAX_POOL_SIZE = 30
"""An untargeted attack chooses from at most this many textures."""

TextureId = tuple[int, int]
"""(class index, texture index within that class)."""


class Dictionary(ABC):
    """Textures by class, read one class at a time.

    Attributes:
        name: identifies the dictionary in results.
        has_tuned_pool: whether it has a tuned untargeted pool, which serves any victim's classes.
    """

    name: str
    manifest: Manifest
    has_tuned_pool = False

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # Copies of an env share their dictionary.

    @abstractmethod
    def list_classes(self) -> list[int]:
        """Return the sorted indices of the classes that have textures."""

    @abstractmethod
    def load_textures(self, class_index: int) -> Tensor:
        """Return a class's textures: uint8 [count, 3, height, width]."""

    @cached_property
    @abstractmethod
    def sha256(self) -> str:
        """The hash of all texture files."""

    def select_textures(self, texture_ids: Sequence[TextureId]) -> list[Tensor]:
        """Return each of `texture_ids` as uint8 [3, height, width]."""
        class_indices = dict.fromkeys(class_index for class_index, _ in texture_ids)
        textures = {class_index: self.load_textures(class_index) for class_index in class_indices}
        return [textures[class_index][texture_index] for class_index, texture_index in texture_ids]

    def draw_pool(self, seed: int) -> tuple[list[TextureId], list[TextureId]]:
        """Return an untargeted attack's textures, and replacements for those of a task's label."""
        count = self.manifest.count
        texture_ids = [
            (class_index, texture_index)
            for class_index in self.list_classes()
            for texture_index in range(count)
        ]
        order = np.random.default_rng(seed).permutation(len(texture_ids))
        shuffled_ids = [texture_ids[position] for position in order]
        # Reserving `count` textures gives the pool the same size for every label.
        pool_size = min(MAX_POOL_SIZE, max(len(texture_ids) - count, count))
        return shuffled_ids[:pool_size], shuffled_ids[pool_size:]

    def describe(self) -> Json:
        """Return the name, manifest and hash, as a run stores them."""
        return {"name": self.name, **self.manifest.model_dump(), "sha256": self.sha256}

    def matches_classes(self, classes: Classes) -> bool:
        """Whether this dictionary's class indices can refer to `classes`."""
        identity = self.manifest.classes
        return identity is None or classes.matches_identity(identity)

    def require_classes(self, classes: Classes, uses_pool: bool) -> None:
        """Raise `InputError` unless this dictionary can attack a victim with `classes`."""
        if not (self.matches_classes(classes) or (uses_pool and self.has_tuned_pool)):
            raise InputError(
                f"dictionary {self.name} is for other classes ({self.manifest.classes}) than the "
                f"victim's ({classes.identity}). Map yours to ImageNet's with class_map, or build "
                "one with `patchattack dictionary build --source YOUR_MODEL --classes ... --out "
                "DIR`, and pass dictionary=DIR. "
                "Monochrome and pixel patches (presets MPA_RGB, Pixel_20) need no dictionary"
            )


class DirectoryDictionary(Dictionary):
    """A directory of `<class index>/<texture index>.png` files, with an optional manifest."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.name = str(path)
        has_manifest = (self.path / MANIFEST_FILE).exists()
        self.manifest = read_manifest(self.path) if has_manifest else self._infer_manifest()

    def _infer_manifest(self) -> Manifest:
        """Take the texture count and size from the first class."""
        for class_index in self._find_class_directories():
            if paths := self._list_texture_files(class_index):
                width, height = open_image(paths[0]).size
                # Stored checksums cover this method name.
                return Manifest(method="folder", count=len(paths), size=(height, width))
        raise InputError(
            f"dictionary must be a directory of <class index>/<n>.png files; {self.name} is not. "
            "`patchattack dictionary import` converts the PatchAttack authors' files"
        )

    def _find_class_directories(self) -> dict[int, Path]:
        """Return the numbered subdirectories in order. Their names may have leading zeros."""
        paths = (path for path in self.path.glob("*") if path.name.isdecimal() and path.is_dir())
        return dict(sorted((int(path.name), path) for path in paths))

    def _list_texture_files(self, class_index: int) -> list[Path]:
        """Return a class's image files in numeric order: 2.png precedes 10.png."""
        directory = self.path / str(class_index)
        if not directory.is_dir():
            directory = self._find_class_directories().get(class_index, directory)
        return sorted(list_image_files(directory), key=lambda path: (len(path.stem), path.stem))

    def get_texture_path(self, class_index: int, texture_index: int) -> Path:
        """Return the path at which a builder writes a texture."""
        return self.path / str(class_index) / f"{texture_index}.png"

    def list_classes(self) -> list[int]:
        return list(filter(self._list_texture_files, self._find_class_directories()))

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for class_index in self._find_class_directories():
            for path in self._list_texture_files(class_index):
                digest.update(f"{class_index} ".encode() + path.read_bytes())
        return digest.hexdigest()

    def list_missing_textures(self, class_index: int) -> list[TextureId]:
        """Return the textures of a class that a builder has yet to write."""
        return [
            (class_index, texture_index)
            for texture_index in range(self.manifest.count)
            if not self.get_texture_path(class_index, texture_index).exists()
        ]

    def write_texture(self, texture_id: TextureId, pixels: Tensor) -> None:
        """Save `pixels`, uint8 [3, height, width]."""
        save_png(to_pil(pixels), self.get_texture_path(*texture_id))

    def load_textures(self, class_index: int) -> Tensor:
        paths = self._list_texture_files(class_index)
        if not paths:
            listing = ", ".join(map(str, self.list_classes()))
            raise InputError(
                f"dictionary {self.name} has no class {class_index}; "
                f"it has {textwrap.shorten(listing, 100, placeholder=' ...')}"
            )
        if len(paths) != self.manifest.count:
            raise InputError(
                f"dictionary {self.name} is damaged or unfinished: class {class_index} has "
                f"{len(paths)} textures, and every class must have {self.manifest.count}"
            )
        return torch.stack([self._read_texture(path) for path in paths])

    def _read_texture(self, path: Path) -> Tensor:
        image = open_image(path)
        height, width = self.manifest.size
        if image.size != (width, height):
            raise InputError(
                f"dictionary {self.name} must have textures of one size, {width} x {height}; "
                f"{path} is {image.width} x {image.height}"
            )
        return to_pixels(image)

"""The dictionaries that ship with the package, and `open_dictionary`, which opens any by name."""

import hashlib
import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path

import torch
from PIL import Image, ImageOps
from platformdirs import user_cache_path
from torch import Tensor

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.inputs.files import PathLike
from patch_env.inputs.images import to_pixels
from patch_env.spaces.dictionary import MAX_POOL_SIZE, Dictionary, DirectoryDictionary, TextureId
from patch_env.spaces.manifest import MANIFEST_FILE, read_manifest

DictionaryLike = PathLike | Dictionary | None

SHIPPED_DIRECTORY = Path(str(files("patch_env.dictionary") / "shipped"))
POOL_ARCHIVE = "pool.zip"

CLASS_COUNT = 1000
CLASSES_PER_ARCHIVE = 250
STORED_TEXTURE_COUNT = 2
"""Stored textures per class. Mirroring and zooming them gives the others."""

ZOOM_MARGIN = 3
"""The pixels that zooming crops from each edge of a texture."""

LEGACY_DICTIONARY_SHA256 = "55effb23acd22ebd3b964387d5ed1ee6e83569c288aefe29e616c26b7b8f5ea8"
"""The hash of `default-1`."""

LEGACY_CACHE_DIRECTORY_NAME = "dictionary-187267c522c2"


class _PoolSettings(Config):
    """`settings["pool"]` in the default dictionary's manifest.

    Attributes:
        classes: the indices of the classes with a texture in `POOL_ARCHIVE`, in the pool's order.
        steps: the pool builder's number of optimiser steps.
        sides, scene: the sides, in pixels, of its patches and of the scenes that it pasted them on.
    """

    classes: list[int]
    steps: int
    sides: list[int]
    scene: int


def get_archive_name(class_index: int) -> str:
    """Return the name of the ZIP file that holds a class's textures."""
    first_index = class_index - class_index % CLASSES_PER_ARCHIVE
    return f"classes-{first_index:03}-{first_index + CLASSES_PER_ARCHIVE - 1}.zip"


@contextmanager
def _wrap_package_data_errors(path: Path) -> Iterator[None]:
    """Turn an error in reading the package's own file `path` into advice to reinstall."""
    try:
        yield
    except (OSError, KeyError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or missing: reinstall patchattack-gym") from error


@cache
def _load_archive(path: Path) -> zipfile.ZipFile:
    # In memory, because forked processes would share an open file's offset.
    return zipfile.ZipFile(io.BytesIO(path.read_bytes()))


def _zoom_texture(texture: Image.Image) -> Image.Image:
    """Crop `ZOOM_MARGIN` from each edge, and resize to the original size."""
    box = (ZOOM_MARGIN, ZOOM_MARGIN, texture.width - ZOOM_MARGIN, texture.height - ZOOM_MARGIN)
    return texture.resize(texture.size, Image.Resampling.LANCZOS, box)


class PackedDictionary(Dictionary):
    """`default`: ZIP files of PNGs for all ImageNet classes, and a pool for untargeted attacks.

    A class's textures 0 and 1 are stored, 2 and 3 are their mirror images, and 4 to 7 are those
    four zoomed. A class in the pool also has texture 8, which was optimised to lower the
    label's margin on any image, and its mirror image 9.
    """

    name = "default"
    has_tuned_pool = True

    def __init__(self, path: Path) -> None:
        self.path = path
        with _wrap_package_data_errors(path / MANIFEST_FILE):
            self.manifest = read_manifest(path)
            self._pool_settings = _PoolSettings.model_validate(self.manifest.settings["pool"])

    def _read_image(self, archive_name: str, class_index: int, texture_index: int) -> Image.Image:
        path = self.path / archive_name
        with _wrap_package_data_errors(path):
            content = _load_archive(path).read(f"{class_index}/{texture_index}.png")
            return Image.open(io.BytesIO(content)).convert("RGB")

    def list_classes(self) -> list[int]:
        return list(range(CLASS_COUNT))

    def load_textures(self, class_index: int) -> Tensor:
        """Return textures 0 to 7. Only `select_textures` loads 8 and 9."""
        textures = [
            self._read_image(get_archive_name(class_index), class_index, texture_index)
            for texture_index in range(STORED_TEXTURE_COUNT)
        ]
        textures += [ImageOps.mirror(texture) for texture in textures]
        textures += [_zoom_texture(texture) for texture in textures]
        return torch.stack([to_pixels(texture) for texture in textures])

    def _load_pool_texture(self, class_index: int, texture_index: int) -> Tensor:
        texture = self._read_image(POOL_ARCHIVE, class_index, 0)
        first_pool_index = self.manifest.count
        is_mirrored = texture_index == first_pool_index + 1
        return to_pixels(ImageOps.mirror(texture) if is_mirrored else texture)

    def select_textures(self, texture_ids: Sequence[TextureId]) -> list[Tensor]:
        # An attack takes all of its textures from the pool, or none.
        _, first_texture_index = texture_ids[0]
        if first_texture_index < self.manifest.count:
            return super().select_textures(texture_ids)
        return [self._load_pool_texture(*texture_id) for texture_id in texture_ids]

    def draw_pool(self, seed: int) -> tuple[list[TextureId], list[TextureId]]:
        """Return the pool's textures, and their substitutes. They are fixed: `seed` is unused."""
        texture_ids = [
            (class_index, texture_index)
            for class_index in self._pool_settings.classes
            for texture_index in (self.manifest.count, self.manifest.count + 1)
        ]
        return texture_ids[:MAX_POOL_SIZE], texture_ids[MAX_POOL_SIZE:]

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        class_archives = map(get_archive_name, range(0, CLASS_COUNT, CLASSES_PER_ARCHIVE))
        for archive_name in (*class_archives, POOL_ARCHIVE):
            with _wrap_package_data_errors(self.path / archive_name):
                digest.update((self.path / archive_name).read_bytes())
        return digest.hexdigest()


class LegacyDictionary(DirectoryDictionary):
    """`default-1`: the 31 classes that runs and policies of format 1 used.

    Release 0.1.0 built other classes into the user's cache. They are read from there if present.
    """

    def __init__(self, path: Path) -> None:
        with _wrap_package_data_errors(path):
            super().__init__(path)
            if self.sha256 != LEGACY_DICTIONARY_SHA256:
                raise ValueError(f"expected hash {LEGACY_DICTIONARY_SHA256}; got {self.sha256}")
        self.name = "default-1"

    def load_textures(self, class_index: int) -> Tensor:
        cache_path = user_cache_path("patchattack-gym") / LEGACY_CACHE_DIRECTORY_NAME
        if self.list_missing_textures(class_index) and (cache_path / str(class_index)).is_dir():
            return DirectoryDictionary(cache_path).load_textures(class_index)
        return super().load_textures(class_index)


SHIPPED_DICTIONARY_TYPES = {"default": PackedDictionary, "default-1": LegacyDictionary}
DEFAULT_DICTIONARY_NAME = "default"


@cache
def load_shipped_dictionary(name: str) -> Dictionary:
    return SHIPPED_DICTIONARY_TYPES[name](SHIPPED_DIRECTORY / name)


def open_dictionary(source: DictionaryLike) -> Dictionary:
    """Return the dictionary in the directory `source`; the default one for None.

    A `str` that is not an existing directory may name a shipped dictionary.
    """
    if source is None:
        return load_shipped_dictionary(DEFAULT_DICTIONARY_NAME)
    if isinstance(source, Dictionary):
        return source
    if isinstance(source, str) and source in SHIPPED_DICTIONARY_TYPES and not Path(source).is_dir():
        return load_shipped_dictionary(source)
    return DirectoryDictionary(source)

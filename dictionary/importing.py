"""Reads the dictionaries that the PatchAttack authors released, without running pickled code."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from patch_env.dictionary.builder import Builder, TextureBatch
from patch_env.errors import InputError
from patch_env.identity.hashes import hash_tasks
from patch_env.inputs.classes import get_imagenet_classes
from patch_env.inputs.files import PathLike
from patch_env.inputs.tasks import Task
from patch_env.spaces.dictionary import TextureId
from patch_env.spaces.manifest import Manifest
from patch_env.victims.checkpoints import read_tensors
from patch_env.victims.network import hash_architecture
from patch_env.victims.zoo import IMAGENET_MEAN, IMAGENET_STD, PAPER_SURROGATE_MODEL, load_model

# By the manifest's method. The groups are the class index and the texture index, if there is one.
_PATH_PATTERNS = {
    "imported textures": r"/attention-style_t-label_(\d+)/[^/]+/[^/]+/cluster_(\d+)/iter_9999\.pt$",
    "imported advpatch": r"/t-label_(\d+)/[^/]+/[^/]+/[^/]+/()patch_with_mask\.pt$",
}


def _find_texture_files(directory: Path) -> tuple[str, dict[TextureId, Path]]:
    """Return the method whose layout `directory` has, and the file of each texture."""
    paths_by_method = defaultdict[str, dict[TextureId, Path]](dict)
    for path in sorted(directory.rglob("*.pt")):
        for method, pattern in _PATH_PATTERNS.items():
            if match := re.search(pattern, path.as_posix()):
                texture_id = (int(match[1]), int(match[2] or 0))
                if duplicate := paths_by_method[method].get(texture_id):
                    raise InputError(f"{duplicate} and {path} are the same texture; remove one")
                paths_by_method[method][texture_id] = path
    if len(paths_by_method) != 1:
        raise InputError(
            f"{directory} must hold either attention-style_t-label_<class> directories (a "
            "TextureDict) or t-label_<class> directories (an AdvPatchDict); "
            f"it has {'both' if paths_by_method else 'neither'}"
        )
    return paths_by_method.popitem()


def _read_texture(path: Path) -> Tensor:
    """Return a file's texture, or its patch cropped to its mask: [3, height, width] in [0, 1]."""
    content = read_tensors(path, "file")
    values = content if isinstance(content, tuple | list) and content else [content]
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim == 3]
    if len(tensors) < len(values) or len(tensors[0]) != 3 or not tensors[0].isfinite().all():
        raise InputError(f"file {path} must hold finite tensors of shape (3, height, width)")
    image, *masks = tensors
    if masks:
        is_inside = masks[0][0] > 0.5
        image = image[:, is_inside.any(1)][:, :, is_inside.any(0)]
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return image.detach() * std + mean


class Importer(Builder):
    """Converts the authors' `TextureDict` or `AdvPatchDict` in `directory`."""

    def __init__(self, directory: PathLike) -> None:
        method, self._paths = _find_texture_files(Path(directory).expanduser().absolute())
        count = max(texture_index for _, texture_index in self._paths) + 1
        self._file_counts = Counter(class_index for class_index, _ in self._paths)
        for class_index, file_count in self._file_counts.items():
            if file_count != count:
                raise InputError(
                    f"class {class_index} in {directory} has only {file_count} of {count} textures"
                )
        _, height, width = _read_texture(next(iter(self._paths.values()))).shape
        with torch.device("meta"):  # The fingerprint needs only the weights' shapes.
            architecture = hash_architecture(load_model(PAPER_SURROGATE_MODEL, False).module)
        self.classes = get_imagenet_classes()
        self.manifest = Manifest(
            method=method,
            count=count,
            size=(height, width),
            classes=self.classes.identity,
            sources={PAPER_SURROGATE_MODEL: architecture},
        )

    def list_input_classes(self) -> list[int]:
        return list(self._file_counts)

    def hash_class_inputs(self, class_index: int) -> str:
        paths = (self._paths[class_index, index] for index in range(self.manifest.count))
        return hash_tasks([Task(path) for path in paths])

    def create_textures(self, batch: TextureBatch) -> Iterator[Tensor]:
        for texture_id in batch.texture_ids:
            path = self._paths[texture_id]
            texture = _read_texture(path)
            if texture.shape[1:] != self.manifest.size:
                raise InputError(
                    f"file {path} must have the other textures' size, {self.manifest.size}; "
                    f"got {tuple(texture.shape[1:])}"
                )
            yield texture
            batch.report_progress(1)

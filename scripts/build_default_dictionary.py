"""Builds the shipped default dictionary. An interrupted run resumes from its --work directory."""

import argparse
import json
import zipfile
from collections.abc import Callable, Mapping
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from patch_env.dictionary.building import build_dictionary
from patch_env.dictionary.transfer import TransferBuilder, TransferSettings
from patch_env.inputs.classes import get_imagenet_classes
from patch_env.inputs.files import open_atomic
from patch_env.inputs.images import ResizeConfig, open_image, to_pixels
from patch_env.inputs.tasks import read_tasks
from patch_env.patches import Canvas, Patches
from patch_env.scoring.selection import create_scorer
from patch_env.spaces.dictionary import MAX_POOL_SIZE, Dictionary, DirectoryDictionary
from patch_env.spaces.manifest import write_manifest
from patch_env.spaces.shipped import (
    CLASS_COUNT,
    CLASSES_PER_ARCHIVE,
    POOL_ARCHIVE,
    SHIPPED_DIRECTORY,
    STORED_TEXTURE_COUNT,
    get_archive_name,
)
from patch_env.victims.lookup import as_victim
from scripts.pool import LabelledImages, PoolBuilder

IMAGE_SIDE = 224

SCREENING_MODEL = "timm:mobilenetv2_100.ra_in1k"
"""It is not one of the surrogate models."""

SCREENING_IMAGE_COUNT = 6
SCREENING_PATCH_SIDE = 44

REBUILT_CLASS_COUNT = 20
"""This many classes, those with the lowest screening scores, are rebuilt with more steps."""

CLASS_SETTINGS = TransferSettings(count=STORED_TEXTURE_COUNT)
REBUILD_SETTINGS = CLASS_SETTINGS.replace(steps=3 * CLASS_SETTINGS.steps)
POOL_SETTINGS = TransferSettings(count=1, steps=360)

POOL_CLASS_COUNT = MAX_POOL_SIZE // 2 + 1
"""Each class gives a texture and its mirror image. The last class replaces a task's own label."""


def read_labelled_images(tasks_path: str, limit: int | None = None) -> LabelledImages:
    tasks = read_tasks(tasks_path)[:limit]
    preprocess = ResizeConfig((IMAGE_SIDE, IMAGE_SIDE))
    pixels = [to_pixels(preprocess(open_image(task.image))) for task in tasks]
    labels = [get_imagenet_classes().get_index(str(task.label), "label") for task in tasks]
    return LabelledImages(torch.stack(pixels), torch.tensor(labels))


def score_classes(dictionary: Dictionary, images: LabelledImages) -> list[float]:
    """Return each class's mean log-probability on `SCREENING_MODEL`, over textures and images."""
    scorer = create_scorer(as_victim(SCREENING_MODEL))
    canvases = [Canvas(pixels) for pixels in images.pixels] * dictionary.manifest.count
    rng = np.random.default_rng(0)
    corners = rng.integers(IMAGE_SIDE - SCREENING_PATCH_SIDE, size=(len(canvases), 1, 2))
    boxes = np.concatenate([corners, np.full_like(corners, SCREENING_PATCH_SIDE)], 2)
    margin = (dictionary.manifest.size[0] - SCREENING_PATCH_SIDE) // 2
    centre = slice(margin, margin + SCREENING_PATCH_SIDE)
    scores = []
    for class_index in dictionary.list_classes():
        crops = dictionary.load_textures(class_index)[:, None, :, centre, centre]
        fills = crops.repeat_interleave(len(images.pixels), 0)
        logits = scorer.score(canvases, Patches(boxes, fills)).logits
        scores.append(round(logits.log_softmax(1)[:, class_index].mean().item(), 2))
    return scores


def _load_or_compute[T](cache_path: Path, compute: Callable[[], T]) -> T:
    """Return the JSON value in `cache_path`, which is first computed if the file is missing."""
    if not cache_path.exists():
        content = json.dumps(compute()).encode()
        with open_atomic(cache_path) as file:
            file.write(content)
    return json.loads(cache_path.read_text())


def _build_in_batches(
    builder: TransferBuilder, class_indices: list[int], path: Path, classes_per_batch: int
) -> DirectoryDictionary:
    """Build with a fixed batch size on any device, because the random streams depend on it."""
    builder.classes_per_batch = classes_per_batch
    return build_dictionary(builder, class_indices, path)


def write_archive(path: Path, class_sources: Mapping[int, DirectoryDictionary]) -> None:
    """Zip each class's textures from its dictionary. Equal textures give equal bytes."""
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for class_index, dictionary in sorted(class_sources.items()):
            for texture_index in range(dictionary.manifest.count):
                content = dictionary.get_texture_path(class_index, texture_index).read_bytes()
                # A ZipInfo has a fixed date, whereas a plain name gets the current time.
                archive.writestr(zipfile.ZipInfo(f"{class_index}/{texture_index}.png"), content)


def pack_dictionary(
    output_directory: Path,
    base: DirectoryDictionary,
    rebuilt: DirectoryDictionary,
    pool: DirectoryDictionary,
    pool_classes: list[int],
) -> None:
    """Write the files that `PackedDictionary` reads. `rebuilt`'s classes replace `base`'s."""
    rebuilt_classes = rebuilt.list_classes()
    for group in batched(base.list_classes(), CLASSES_PER_ARCHIVE, strict=False):
        class_sources = {index: rebuilt if index in rebuilt_classes else base for index in group}
        write_archive(output_directory / get_archive_name(group[0]), class_sources)
    write_archive(output_directory / POOL_ARCHIVE, dict.fromkeys(pool_classes, pool))
    hyperparameters = {name: pool.manifest.settings[name] for name in ("steps", "sides", "scene")}
    settings = {
        **base.manifest.settings,
        "rebuilt": {
            "screen": SCREENING_MODEL,
            "classes": rebuilt_classes,
            "steps": rebuilt.manifest.settings["steps"],
        },
        "pool": {"classes": pool_classes, **hyperparameters},
    }
    # Mirroring and zooming each double the stored textures.
    manifest = base.manifest.replace(count=4 * STORED_TEXTURE_COUNT, settings=settings)
    write_manifest(output_directory, manifest)


def build_default_dictionary(
    training_tasks: str, screening_tasks: str, work_directory: Path, output_directory: Path
) -> None:
    all_classes = list(range(CLASS_COUNT))
    base_builder = TransferBuilder(CLASS_SETTINGS)
    base = _build_in_batches(base_builder, all_classes, work_directory / "classes", 20)

    screening_images = read_labelled_images(screening_tasks, SCREENING_IMAGE_COUNT)
    scores = _load_or_compute(
        work_directory / "screen.json", lambda: score_classes(base, screening_images)
    )
    weakest_classes = sorted(all_classes, key=scores.__getitem__)[:REBUILT_CLASS_COUNT]
    rebuilder = TransferBuilder(REBUILD_SETTINGS)
    rebuilt = _build_in_batches(rebuilder, weakest_classes, work_directory / "weakest", 10)

    pool_builder = PoolBuilder(POOL_SETTINGS, base, read_labelled_images(training_tasks))
    pool_classes = _load_or_compute(
        work_directory / "pool.json", lambda: pool_builder.select_classes(POOL_CLASS_COUNT)
    )
    pool = _build_in_batches(pool_builder, pool_classes, work_directory / "pool", 8)
    pack_dictionary(output_directory, base, rebuilt, pool, pool_classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--training", required=True, help="ImageNet images in class directories, for the pool")
    add("--screening", required=True, help="a task list, whose first images screen the classes")
    add("--work", type=Path, required=True, help="a directory for intermediate results")
    add("--out", type=Path, default=SHIPPED_DIRECTORY / "default")
    options = parser.parse_args()
    build_default_dictionary(options.training, options.screening, options.work, options.out)


if __name__ == "__main__":
    main()

"""A few successes from each run, without and with their patches, and with Grad-CAM maps."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.records import Record
from patch_env.errors import DownloadError, InputError
from patch_env.inputs.images import open_image
from patch_env.victims.gradcam import heat_map
from patch_env.victims.lookup import as_victim
from patch_env.victims.victim import Victim

_MAX_ENTRY_COUNT = 12
_MAX_ENTRIES_PER_RUN = 4
_THUMBNAIL_SIZE = (384, 384)


class GalleryEntry(NamedTuple):
    """One success. Each of `thumbnails` is the content of a PNG file, and its title."""

    caption: str
    thumbnails: list[tuple[bytes, str]]


def _try_load_victim(run: Run, importable_victim: str | None) -> Victim | None:
    published_victim = run.find_published_victim(importable_victim)
    if published_victim is None:
        return None
    name, defences = published_victim
    try:
        victim = as_victim(name, defence=defences)
        victim.resolve_classes()
    except DownloadError, InputError:
        return None
    return victim


def encode_thumbnail(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(content, "PNG")
    return content.getvalue()


def _create_entry(run: Run, record: Record, victim: Victim | None) -> GalleryEntry:
    predictions = [(record.clean, record.clean_prediction), (record.adversarial, record.prediction)]
    titled_images = []
    for image_name, prediction in predictions:
        path = run.find_image(image_name)
        if path and prediction is not None:
            class_name = victim.classes.get_name(prediction) if victim else str(prediction)
            titled_images.append((open_image(path), class_name))
    if victim:
        with suppress(InputError):  # Grad-CAM needs a convolutional victim with gradients.
            titled_images += [
                (heat_map(image, victim), f"Grad-CAM: {title}") for image, title in titled_images
            ]
    caption = f"{run.name}: {record.image}, queries {record.queries:,}, area {record.area:.2%}"
    return GalleryEntry(
        caption, [(encode_thumbnail(image), title) for image, title in titled_images]
    )


def create_gallery(runs: Sequence[Run], importable_victim: str | None) -> Iterator[GalleryEntry]:
    """Yield the first successes of the runs that have image files.

    Args:
        importable_victim: the only `module:name` that may be imported, for Grad-CAM.
    """
    runs = [
        run
        for run in runs
        if (run.directory / "images").is_dir() and any(record.is_success for record in run.records)
    ][:_MAX_ENTRY_COUNT]
    for run in runs:
        entry_count = min(_MAX_ENTRIES_PER_RUN, _MAX_ENTRY_COUNT // len(runs))
        successes = [record for record in run.records if record.is_success][:entry_count]
        records = [record for record in successes if run.find_image(record.adversarial)]
        victim = _try_load_victim(run, importable_victim) if records else None
        for record in records:
            yield _create_entry(run, record, victim)

"""Training images for the builders that need them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patch_env.errors import InputError
from patch_env.inputs.classes import Classes
from patch_env.inputs.files import PathLike
from patch_env.inputs.images import open_image, to_pixels
from patch_env.inputs.tasks import Task, read_tasks
from patch_env.patches import to_unit

_logger = logging.getLogger(__name__)


def group_by_class(images: PathLike, classes: Classes) -> dict[int, list[Task]]:
    """Return the labelled tasks of an image directory or a CSV file, by class index."""
    class_tasks = defaultdict(list)
    for task in read_tasks(images):
        if task.label is not None:
            class_tasks[classes.get_index(task.label, f"the class of {task.name}")].append(task)
    if not class_tasks:
        raise InputError(f"images {images} must have a subdirectory for each class")
    return dict(class_tasks)


def load_resized_images(tasks: Iterable[Task], size: tuple[int, int]) -> Iterator[Tensor]:
    """Yield each image, uncropped, as [3, *size] in [0, 1]. Log and skip unreadable ones."""
    height, width = size
    for task in tasks:
        try:
            image = open_image(task.image)
        except InputError as error:
            _logger.warning("%s; skipping it", error)
        else:
            yield to_unit(to_pixels(image.resize((width, height), Image.Resampling.BILINEAR)))


def iterate_shuffled_batches(
    tasks: Sequence[Task], size: tuple[int, int], batch_size: int, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Yield [batch_size, 3, *size] in [0, 1] indefinitely, reshuffling after each epoch."""

    def iterate_images() -> Iterator[Tensor]:
        while True:
            shuffled_tasks = (tasks[index] for index in rng.permutation(len(tasks)).tolist())
            images = load_resized_images(shuffled_tasks, size)
            first_image = next(images, None)
            if first_image is None:
                raise InputError(f"images must hold a readable image; none of {len(tasks)} is")
            yield first_image
            yield from images

    return map(torch.stack, batched(iterate_images(), batch_size, strict=True))

"""A task list as labelled images at a victim's input size, and its held-out part."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from patch_env.agents.learning.holdout import iterate_tasks
from patch_env.errors import InputError
from patch_env.identity.duplicates import identify_images
from patch_env.inputs.classes import Classes
from patch_env.inputs.images import open_image
from patch_env.inputs.tasks import Task, read_tasks
from patch_env.victims.victim import Victim

HELD_OUT_DIVISOR = 10
"""By default, one in this many distinct images is held out."""

MAX_HELD_OUT_IMAGES = 100
"""The limit of that default. Certifying one image takes up to 666 forward passes."""

MAX_CACHE_BYTES = 2**31


class LabelledImages:
    """The `rows` of `tasks`. Decoded images are cached, up to `MAX_CACHE_BYTES`.

    Attributes:
        labels: the class index of each image.
    """

    def __init__(
        self, victim: Victim, tasks: Sequence[Task], labels: np.ndarray, rows: Sequence[int]
    ) -> None:
        self.labels = labels[list(rows)]
        self._victim = victim
        self._tasks = tasks
        self._rows = rows
        self._cache: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def load_image(self, index: int) -> Tensor:
        """Return uint8 [3, height, width], which the caller must not overwrite."""
        if index in self._cache:
            return self._cache[index]
        # `iterate_tasks` fixes a dataset's random augmentations, so a resume sees the same pixels.
        row = Subset(self._tasks, [self._rows[index]])  # type: ignore[arg-type, var-annotated]
        (task,) = iterate_tasks(read_tasks(row))
        pixels = self._victim.prepare(task.image)
        if len(self._cache) * pixels.numel() < MAX_CACHE_BYTES:
            self._cache[index] = pixels
        return pixels

    def load_batch(self, indices: np.ndarray) -> Tensor:
        """Return uint8 [indices, 3, height, width]."""
        return torch.stack([self.load_image(index) for index in indices.tolist()])


class ImageSplit(NamedTuple):
    training: LabelledImages
    held_out: LabelledImages


def read_labels(tasks: Sequence[Task], classes: Classes, argument: str) -> np.ndarray:
    """Return the class index of each task. Error messages call the list `argument`."""
    labels = []
    for task in iterate_tasks(tasks):
        if task.label is None:
            raise InputError(
                f"harden needs a label for every image, and {task.name} of {argument} has none: "
                "use one directory for each class, a CSV file with a label column, or --labels"
            )
        labels.append(classes.get_index(task.label, f"the label of {task.name}"))
    return np.array(labels)


def _shuffle_stratified(labels: np.ndarray) -> np.ndarray:
    """Return a fixed permutation, of which every prefix has the classes' proportions."""
    rng = np.random.default_rng(0)
    quantiles = np.zeros(len(labels))
    for label in np.unique(labels):
        (rows,) = np.nonzero(labels == label)
        quantiles[rows] = (rng.permutation(len(rows)) + rng.random()) / len(rows)
    return quantiles.argsort()


def _sample_held_out_rows(image_hashes: Sequence[Hashable], labels: np.ndarray) -> list[int]:
    """Return a fixed random sample of distinct images, which leaves every class some image."""
    rows_by_hash = defaultdict(list)
    for row, image_hash in enumerate(image_hashes):
        rows_by_hash[image_hash].append(row)
    row_groups = list(rows_by_hash.values())
    image_count = min(MAX_HELD_OUT_IMAGES, len(row_groups) // HELD_OUT_DIVISOR)
    remaining_counts = Counter(labels.tolist())
    held_out_rows: list[int] = []
    for index in _shuffle_stratified(labels[[rows[0] for rows in row_groups]]):
        if len(held_out_rows) == image_count:
            break
        group_counts = Counter(labels[row_groups[index]].tolist())
        if all(count < remaining_counts[label] for label, count in group_counts.items()):
            remaining_counts.subtract(group_counts)
            held_out_rows.append(row_groups[index][0])
    if not held_out_rows:
        raise InputError(
            f"tasks has too few images to hold any out: {len(row_groups)} distinct images of "
            f"{len(remaining_counts)} classes. Pass at least {HELD_OUT_DIVISOR}, with several of "
            "each class, or pass --eval-tasks"
        )
    return held_out_rows


def _require_one_size(victim: Victim, tasks: Iterable[Task]) -> None:
    if victim.framing is None and len({open_image(task.image).size for task in tasks}) > 1:
        raise InputError(
            f"the images have several sizes, and victim {victim.name} declares none: "
            "pass its input size as --size"
        )


def split_images(
    victim: Victim, tasks: Sequence[Task], eval_tasks: Sequence[Task] | None
) -> ImageSplit:
    """Hold out `eval_tasks`, or else a sample of `tasks`. No copy of those is trained on."""
    labels = read_labels(tasks, victim.classes, "tasks")
    eval_labels = read_labels(eval_tasks or [], victim.classes, "eval_tasks")

    def iterate_all_tasks() -> Iterable[Task]:
        return chain(iterate_tasks(tasks), iterate_tasks(eval_tasks or []))

    _require_one_size(victim, iterate_all_tasks())
    all_hashes = identify_images(task.image for task in iterate_all_tasks())
    image_hashes = all_hashes[: len(tasks)]
    if eval_tasks is None:
        held_out_rows = _sample_held_out_rows(image_hashes, labels)
        held_out = LabelledImages(victim, tasks, labels, held_out_rows)
        excluded_hashes = {image_hashes[row] for row in held_out_rows}
    else:
        held_out = LabelledImages(victim, eval_tasks, eval_labels, range(len(eval_tasks)))
        excluded_hashes = set(all_hashes[len(tasks) :])
    training_rows = [
        row for row, image_hash in enumerate(image_hashes) if image_hash not in excluded_hashes
    ]
    if len(training_rows) < 2:
        raise InputError(
            f"tasks must have 2 or more images that eval_tasks lacks; got {len(training_rows)}"
        )
    return ImageSplit(LabelledImages(victim, tasks, labels, training_rows), held_out)

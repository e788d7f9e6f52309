"""Split tasks into a training set and a held-out set that have no image in common."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
from torch.utils.data import Subset

from patch_env.errors import InputError
from patch_env.identity.duplicates import identify_images
from patch_env.inputs.tasks import Task, read_tasks
from patch_env.seeding import seed_global_generators

MAX_EVALUATION_TASKS = 100
HELD_OUT_DIVISOR = 10
"""By default, one in this many distinct images is held out."""


class TaskSplit(NamedTuple):
    training: Sequence[Task]
    held_out: list[Task]


def _read_task(tasks: Sequence[Task], index: int) -> Task:
    if isinstance(tasks, list):
        return tasks[index]
    # Under one seed, a dataset that augments at random returns the same pixels on every run.
    with seed_global_generators(np.random.default_rng(0)):
        return tasks[index]


def iterate_tasks(tasks: Sequence[Task]) -> Iterator[Task]:
    """Yield the tasks lazily, with a dataset's random augmentations fixed."""
    return (_read_task(tasks, index) for index in range(len(tasks)))


def sample_held_out_rows(image_hashes: list[Hashable]) -> list[int]:
    """Return the rows to evaluate on, of a fixed random sample of the distinct images."""
    rows_by_hash = defaultdict(list)
    for row, image_hash in enumerate(image_hashes):
        rows_by_hash[image_hash].append(row)
    row_groups = list(rows_by_hash.values())
    image_count = min(MAX_EVALUATION_TASKS, math.ceil(len(row_groups) / HELD_OUT_DIVISOR))
    order = np.random.default_rng(0).permutation(len(row_groups))
    held_out_groups = [row_groups[index] for index in order[:image_count]]
    # Every image's first row comes before any second row, so that the limit drops no image.
    interleaved_rows = chain.from_iterable(zip_longest(*held_out_groups))
    return [row for row in interleaved_rows if row is not None][:MAX_EVALUATION_TASKS]


def split_tasks(tasks: Sequence[Task], eval_tasks: Sequence[Task] | None) -> TaskSplit:
    """Hold out the first 100 of `eval_tasks` or, without them, a tenth of the distinct images.

    Every row of `tasks` that has a held-out image's pixels is excluded from training.
    """
    held_out = list(islice(iterate_tasks(eval_tasks or []), MAX_EVALUATION_TASKS))
    all_hashes = identify_images(task.image for task in chain(iterate_tasks(tasks), held_out))
    image_hashes = all_hashes[: len(tasks)]
    excluded_hashes = set(all_hashes[len(tasks) :])
    if eval_tasks is None:
        held_out_rows = sample_held_out_rows(image_hashes)
        held_out = [_read_task(tasks, row) for row in held_out_rows]
        excluded_hashes = {image_hashes[row] for row in held_out_rows}
    training_rows = [
        row for row, image_hash in enumerate(image_hashes) if image_hash not in excluded_hashes
    ]
    if not training_rows:
        raise InputError(
            "tasks must contain an image that is not held out: pass at least two distinct images, "
            "or eval_tasks with other images"
        )
    # A `Subset` leaves a dataset's images unloaded.
    training = Subset(tasks, training_rows)  # type: ignore[arg-type, var-annotated]
    return TaskSplit(read_tasks(training), held_out)

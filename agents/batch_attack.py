"""`attack_batch`: tensors in, tensors out."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from patch_env.agents.attack import attack_tasks, collect_results
from patch_env.agents.concurrency import MAX_CONCURRENCY, get_fastest_concurrency, plan_batches
from patch_env.agents.experiment import Experiment, create_experiment
from patch_env.agents.result import Result
from patch_env.agents.settings import AttackSettings
from patch_env.errors import InputError, require_count
from patch_env.inputs.image_batches import (
    ClassBatchLike,
    ImageBatchLike,
    convert_pixels,
    copy_changed_pixels,
    read_class_batch,
    read_image_batch,
)
from patch_env.inputs.images import to_pixels
from patch_env.inputs.tasks import Task
from patch_env.patches import to_bytes
from patch_env.torch_state import get_module_device, reset_torch_modes
from patch_env.victims.lookup import VictimLike

MAX_ROUNDING_ERROR = 1e-6
"""An image that is this close to its 8-bit form counts as equal to it."""


@dataclass(frozen=True)
class BatchResult:
    """The outcome of `attack_batch`. Every tensor is on the input's device, without a gradient.

    Attributes:
        images: the input with each row's best patches, in its dtype. If the victim has another
            size, they are resized and cropped to it.
        success: bool [batch], whether the patches fool the eager float32 model.
        already_wrong: bool [batch], the rows that were misclassified and so were not attacked.
        queries: int64 [batch].
        area: float32 [batch], the fraction of the image that the patches cover.
        results: each row's `Result`, with its `patches` and `prediction`.
    """

    images: Tensor = field(repr=False)
    success: Tensor
    already_wrong: Tensor
    queries: Tensor
    area: Tensor
    results: list[Result] = field(repr=False)


@reset_torch_modes()
def attack_batch(
    images: ImageBatchLike,
    victim: VictimLike,
    labels: ClassBatchLike = None,
    targets: ClassBatchLike = None,
    *,
    concurrency: int | None = None,
    **settings: Any,
) -> BatchResult:
    """Attack a batch of images, with common forward passes. Each gets what `attack` gives it.

    Args:
        images: float RGB in [0, 1], [batch, 3, height, width].
        victim: as for `attack`. A module is used with its current weights, and is not changed.
        labels: a class for each image, or one for all. By default the victim's predictions.
        targets: likewise. They make the attack targeted.
        concurrency: how many attacks share each forward pass. By default it suits the device.
        settings: as for `attack`.
    """
    images = read_image_batch(images)
    row_labels = read_class_batch("labels", labels, len(images))
    row_targets = read_class_batch("targets", targets, len(images))
    if concurrency is not None:
        concurrency = require_count("concurrency", concurrency, MAX_CONCURRENCY)
    if targets is not None:
        settings["targeted"] = True
    experiment = _create_batch_experiment(victim, images.device, settings)

    host_images = images.cpu()
    pixels, inexact_images = _convert_to_pixels(host_images)
    framing = experiment.victim.framing
    size = framing.size if framing else images.shape[2:]
    is_resized = images.shape[2:] != size
    float_images = None if is_resized else inexact_images
    tasks = list(map(Task, pixels, row_labels, row_targets, strict=True))
    concurrency = concurrency or get_fastest_concurrency(experiment.victim)
    plan = plan_batches(experiment, tasks, concurrency)
    outcomes = attack_tasks(experiment, tasks, plan, float_images=float_images)
    results = collect_results(_add_row_to_errors(outcomes))

    attacked_pixels = torch.empty((len(images), 3, *size), dtype=torch.uint8)
    for row, result in enumerate(results):
        attacked_pixels[row] = to_pixels(result.image)
    if is_resized:
        attacked_images = convert_pixels(attacked_pixels, images.dtype)
    else:
        attacked_images = copy_changed_pixels(host_images, pixels, attacked_pixels)
    return _create_batch_result(attacked_images.to(images.device), results)


def _create_batch_experiment(
    victim: VictimLike, image_device: torch.device, settings: dict[str, Any]
) -> Experiment:
    if callable(victim) and get_module_device(victim) is None and settings.get("device") is None:
        settings = settings | {"device": image_device}  # A function declares no device.
    experiment = create_experiment(AttackSettings(victim=victim, **settings))
    if not experiment.victim.is_snapshot:
        return experiment
    # The module may have new weights in the next call, so an export would serve only this one.
    return replace(experiment, victim=experiment.victim.replace(backend="eager"))


def _convert_to_pixels(images: Tensor) -> tuple[Tensor, list[Tensor | None]]:
    """Return `images` in 8 bits, and each of them as given, or None where the two are equal."""
    if not images.is_floating_point():
        return images, [None] * len(images)
    pixels = torch.empty_like(images, dtype=torch.uint8)
    inexact_images = []
    # Temporaries of a whole batch's size would cost more in page faults than the arithmetic does.
    for row, image in enumerate(images):
        pixels[row] = to_bytes(image.float())
        error = convert_pixels(pixels[row], torch.float32).sub_(image).abs_().max()
        inexact_images.append(image if error > MAX_ROUNDING_ERROR else None)
    return pixels, inexact_images


def _add_row_to_errors(
    outcomes: Generator[tuple[int, Result | Exception]],
) -> Generator[tuple[int, Result | Exception]]:
    with closing(outcomes):
        for row, outcome in outcomes:
            if isinstance(outcome, InputError):
                outcome.args = (f"row {row}: {outcome}",)
            elif isinstance(outcome, Exception):
                outcome.add_note(f"This was in the attack on row {row}")
            yield row, outcome


def _create_batch_result(images: Tensor, results: list[Result]) -> BatchResult:
    def create_column(values: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(images.device)

    statuses = [result.status for result in results]
    return BatchResult(
        images=images,
        success=create_column([status == "success" for status in statuses], torch.bool),
        already_wrong=create_column([status == "already_wrong" for status in statuses], torch.bool),
        queries=create_column([result.queries for result in results], torch.int64),
        area=create_column([result.area for result in results], torch.float32),
        results=results,
    )

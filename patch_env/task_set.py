"""Tasks, resolved for one victim: their canvases, their goals and their clean predictions."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from patch_env.canvases import CanvasStore
from patch_env.errors import InputError
from patch_env.inputs.classes import Classes, ClassLike, detect_off_by_one_labels
from patch_env.inputs.images import ImageLike, ResizeConfig, open_image, to_pixels
from patch_env.inputs.tasks import Task
from patch_env.objective import UNTARGETED, Goal
from patch_env.patches import Canvas

LABEL_CHECK_COUNT = 8
"""How many tasks are sampled to detect labels that are numbered from 1."""


def _is_preprocessed(image: ImageLike, framing: ResizeConfig | None) -> TypeGuard[Tensor]:
    if not (isinstance(image, Tensor) and image.dtype == torch.uint8 and image.is_cpu):
        return False
    return framing is not None and image.shape == (3, *framing.size)


def load_pixels(task: Task, framing: ResizeConfig | None) -> Tensor:
    """Return the task's image, resized and cropped by `framing`: uint8 [3, height, width]."""
    if _is_preprocessed(task.image, framing):
        return task.image.clone(memory_format=torch.contiguous_format)
    image = open_image(task.image)
    return to_pixels(framing(image) if framing else image)


class TaskSet:
    """It knows the clean predictions, which cost no query, so agents never receive it.

    Args:
        tasks: one task, or a list from which resets sample.
        first_pixels: the first task's preprocessed image.
        device: where patches are painted, and so where a space keeps its textures.
        classify: from canvases to the victim's class for each.
        target: overrides the target of every task.
        seed: for the targets that are sampled. None until a seeded reset supplies one.

    Attributes:
        size: the (height, width) of every task's image.
        is_list: whether resets sample from it, and skip tasks that leave nothing to attack.
        goals: int [tasks, 2], each row a `Goal`. Only the rows of resolved tasks are set.
        is_resolved: bool [tasks], whether a task's goal has been computed.
        skip_reasons: why each task that a reset rejected cannot be attacked, by task index.
    """

    def __init__(
        self,
        tasks: Task | Sequence[Task],
        first_pixels: Tensor,
        *,
        framing: ResizeConfig | None,
        classes: Classes,
        device: torch.device,
        classify: Callable[[Sequence[Canvas]], list[int]],
        targeted: bool,
        target: ClassLike | None,
        seed: int | None,
    ) -> None:
        self.is_list = not isinstance(tasks, Task)
        self._tasks = [tasks] if isinstance(tasks, Task) else tasks
        self.framing = framing
        self.classes = classes
        self.device = device
        self.targeted = targeted or target is not None
        self.seed = seed
        self.size = (first_pixels.shape[1], first_pixels.shape[2])
        self.canvases = CanvasStore(self._load_pixels, len(self), first_pixels, device)
        self.goals = np.zeros((len(self), 2), np.int64)
        self.is_resolved = np.zeros(len(self), bool)
        self.skip_reasons: dict[int, str] = {}
        self._classify = classify
        self._target = target
        self._clean_predictions: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def get_task(self, index: int) -> Task:
        return self._tasks[index]

    def _load_pixels(self, index: int) -> Tensor:
        task = self._tasks[index]
        pixels = load_pixels(task, self.framing)
        _, height, width = pixels.shape
        if (height, width) != self.size:
            raise InputError(
                f"tasks must have images of one size, {self.size[1]} x {self.size[0]}; {task.name} "
                f"is {width} x {height}. Victim(model, size=...) resizes them"
            )
        return pixels

    def set_seed(self, seed: int) -> None:
        """Sample targets from `seed`, discarding the goals that have been resolved so far."""
        self.seed = seed
        self.is_resolved[:] = False
        self.skip_reasons.clear()

    def get_clean_prediction(self, index: int) -> int:
        if index not in self._clean_predictions:
            self.resolve_clean_predictions([index])
        return self._clean_predictions[index]

    def resolve_clean_predictions(self, indices: Iterable[int]) -> None:
        """Classify the images of those tasks that have no clean prediction yet, as one batch."""
        missing_indices = []
        for index in dict.fromkeys(indices):
            if index in self._clean_predictions:
                continue
            if (prediction := self._tasks[index].clean_prediction) is None:
                missing_indices.append(index)
            else:
                self._clean_predictions[index] = prediction
        if missing_indices:
            predictions = self._classify(list(map(self.canvases.get_clean, missing_indices)))
            self._clean_predictions.update(zip(missing_indices, predictions, strict=True))

    def set_clean_prediction(self, index: int, prediction: int) -> None:
        """Store a prediction that the caller has computed, as in a batch with other images."""
        self._clean_predictions[index] = prediction

    def get_goal(self, index: int) -> Goal:
        """Return a task's goal, and resolve it on first use."""
        if not self.is_resolved[index]:
            self.goals[index] = self._resolve_goal(index)
            self.is_resolved[index] = True
        return Goal(*self.goals[index].tolist())

    def _resolve_goal(self, index: int) -> Goal:
        """The label defaults to the clean prediction, and the target to a random other class."""
        task = self._tasks[index]
        label_like = self.get_clean_prediction(index) if task.label is None else task.label
        label = self.classes.get_index(label_like, self._format_argument_name("label", index))
        if not self.targeted:
            return Goal(label, UNTARGETED)
        target = task.target if self._target is None else self._target
        if target is None:
            rng = self.canvases.get_clean(index).create_generator(self.seed or 0)
            target = (label + int(rng.integers(1, self.classes.count))) % self.classes.count
        return Goal(
            label, self.classes.get_index(target, self._format_argument_name("target", index))
        )

    def _format_argument_name(self, argument: str, index: int) -> str:
        """Return what an error message calls `argument` of one task."""
        return f"{argument} of {self._tasks[index].name}" if len(self) > 1 else argument

    def require_distinct_target(self, index: int) -> None:
        label, target = self.get_goal(index)
        if target == label:
            raise InputError(
                f"{self._format_argument_name('target', index)} must differ from the label; "
                f"both are {label} ({self.classes.get_name(label)})"
            )

    def find_skip_reason(self, index: int) -> str | None:
        """Return why a task leaves nothing to attack, or None."""
        label, target = self.get_goal(index)
        if target == label:
            return "label_is_target"
        return None if self.get_clean_prediction(index) == label else "already_wrong"

    def validate(self) -> None:
        """Report a faulty victim, target or numbering of labels now, and not in a later step."""
        self.get_clean_prediction(0)
        if len(self) > 1:
            self._warn_if_off_by_one()
        else:
            self.require_distinct_target(0)

    def _warn_if_off_by_one(self) -> None:
        """With labels numbered from 1, nearly every task would be skipped as `already_wrong`."""
        offsets: list[int] = []
        for index in range(0, len(self), -(-len(self) // LABEL_CHECK_COUNT)):
            with suppress(InputError):  # The reset that samples this task raises it again.
                offsets.append(self.get_goal(index).label - self.get_clean_prediction(index))
            if 0 in offsets:
                return
        if message := detect_off_by_one_labels(offsets):
            warnings.warn(f"in a sample of the tasks, {message}", stacklevel=2)

"""Rectangles that show the same region of another image, as in DevoPatch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patch_env.boxes import create_rectangles
from patch_env.errors import InputError
from patch_env.inputs.files import PathLike
from patch_env.inputs.images import ResizeConfig, get_sample_image_path
from patch_env.inputs.tasks import Task, read_tasks
from patch_env.objective import UNTARGETED, Goal
from patch_env.patches import Patches
from patch_env.spaces.image_banks import ImageBanks
from patch_env.spaces.space import Fields, PatchRecord, PatchSpace
from patch_env.task_set import TaskSet, load_pixels

SAMPLE_IMAGES = ("coffee.png", "rocket.jpg", "motorcycle_left.png", "astronaut.png")
FILL_COUNT = len(SAMPLE_IMAGES)


class RegionSpace(PatchSpace):
    """Two opposite corners as (row, column), both included; then which of four images fills them.

    Those are the first of the target's class in the directory `images` or, if untargeted, of other
    classes than the label. Without `images` they are sample images.
    """

    name = "region"
    fields = Fields(corner=2, opposite=2, image=1)
    has_free_area = True

    def __init__(self, task_set: TaskSet, images: PathLike | None) -> None:
        if images is None and task_set.targeted:
            raise InputError("a targeted attack needs images of its target: give images=DIR")
        self.sizes = (*task_set.size, *task_set.size, FILL_COUNT)
        self.device = task_set.device
        self._classes = task_set.classes
        self._framing = task_set.framing or ResizeConfig(task_set.size)
        self._directory = images
        samples = [Task(get_sample_image_path(name), name=name) for name in SAMPLE_IMAGES]
        self._fills_by_class: dict[int | None, list[Task]] = {}
        for fill in samples if images is None else read_tasks(Path(images)):
            class_index = (
                None if fill.label is None else self._classes.get_index(fill.label, fill.name)
            )
            self._fills_by_class.setdefault(class_index, []).append(fill)
        bank_shape = (FILL_COUNT, 3, *task_set.size)
        self._banks = ImageBanks(
            self._select_fills, self._load_fills, self._classes.count, bank_shape, task_set.size
        )

    def _select_fills(self, goal: Goal) -> tuple[Task, ...]:
        if goal.target == UNTARGETED:
            required_class = "another class"
            fills = [
                fill
                for class_index, class_fills in self._fills_by_class.items()
                if class_index != goal.label
                for fill in class_fills[:FILL_COUNT]
            ]
        else:
            required_class = self._classes.get_name(goal.target)
            fills = self._fills_by_class.get(goal.target, [])
        if not fills:
            raise InputError(f"images {self._directory} has no subdirectory for {required_class}")
        return tuple(fills[number % len(fills)] for number in range(FILL_COUNT))

    def _load_fills(self, fills: tuple[Task, ...]) -> Tensor:
        return torch.stack([load_pixels(fill, self._framing) for fill in fills])

    def prepare(self, goal: Goal) -> None:
        self._banks.get(goal)

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        fields = self.fields
        boxes = create_rectangles(actions[..., fields.corner], actions[..., fields.opposite])
        image_indices = actions[..., fields.image.start]
        origin = np.zeros_like(image_indices)
        fills = self._banks.crop(goals, image_indices, origin, origin, self.device)
        return Patches(boxes, fills, actions)

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        return {"fill": self._select_fills(goal)[action[self.fields.image.start]].name}

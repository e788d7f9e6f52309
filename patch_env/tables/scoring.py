"""A table in the victim's place, behind the same oracle as a live one."""

import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch

from patch_env.boxes import create_squares
from patch_env.errors import InputError
from patch_env.inputs.classes import Classes
from patch_env.inputs.tasks import Task
from patch_env.objective import Feedback, Goal, Objective, Responses
from patch_env.oracle.oracle import Oracle
from patch_env.oracle.task_scorer import Evaluation
from patch_env.patches import CPU, Patches
from patch_env.spaces.grid import GRID_SHAPE, GridSpace, to_cells
from patch_env.spaces.space import PatchRecord
from patch_env.tables.table import Table
from patch_env.task_set import TaskSet

DIAGRAM_SIZE = GRID_SHAPE[:2]
"""A table has no pixels, so a task's canvas is a black diagram with one for each position."""

_WHITE = torch.full((1, 1, 3, 1, 1), 255, dtype=torch.uint8)


class DiagramGridSpace(GridSpace):
    """Marks an action's position on the diagram."""

    def decode(self, actions: np.ndarray, goals: np.ndarray) -> Patches:
        boxes = create_squares(actions[..., self.fields.place], 1)
        return Patches(boxes, _WHITE.expand(*actions.shape[:2], -1, -1, -1), actions)

    def describe(self, action: list[int], goal: Goal) -> PatchRecord:
        return {"texture": action[self.fields.texture.start]}


class TableScorer:
    """Looks margins up. It stores no probability, so `log_score` is the margin too."""

    feedback: Feedback = "scores"
    is_random = False

    def __init__(self, table: Table, task_set: TaskSet) -> None:
        self._margins = table.margins
        self._commit_counts = task_set.canvases.commit_counts

    def score(
        self,
        task_indices: np.ndarray,
        patches: Patches,
        find_improvements: Callable[[Responses], np.ndarray],
    ) -> Evaluation:
        """Stored margins need no confirmation, so `find_improvements` is not called."""
        has_commits = np.count_nonzero(self._commit_counts[task_indices])
        if patches.actions is None or patches.actions.shape[1] != 1 or has_commits:
            raise InputError("a table scores exactly one patch on the clean image in each query")
        margins = self._margins[task_indices, to_cells(patches.actions[:, 0])].astype(np.float64)
        return Evaluation(Responses(margins.copy(), margins, margins > 0), forward_pass_count=0)


def _reject_classification(canvases: object) -> NoReturn:
    raise InputError("a table has no victim to classify with")


def create_table_oracle(table: Table, budget: int | None = None) -> Oracle:
    """Return an oracle on the tasks of `table`, with at most `budget` queries for each."""
    diagram = torch.zeros(3, *DIAGRAM_SIZE, dtype=torch.uint8)
    tasks = [
        Task(diagram, label, name=image, clean_prediction=label)
        for image, label in zip(table.images, table.labels.tolist(), strict=True)
    ]
    task_set = TaskSet(
        tasks,
        diagram,
        framing=None,
        classes=Classes(int(table.labels.max()) + 2),
        device=CPU,
        classify=_reject_classification,
        targeted=False,
        target=None,
        seed=0,
    )
    objective = Objective(math.prod(DIAGRAM_SIZE), math.inf)
    return Oracle(task_set, TableScorer(table, task_set), objective, budget)

"""The read-only view of an oracle, which envs expose as `oracle`."""

from patch_env.errors import require_count
from patch_env.objective import Feedback, Goal
from patch_env.oracle.best_results import Placement
from patch_env.oracle.oracle import Oracle
from patch_env.patches import Canvas, Patches


class Ledger:
    """A live, read-only view of one task's goal, counts and best result."""

    __slots__ = ("_index", "_oracle")

    def __init__(self, oracle: Oracle, index: int) -> None:
        self._oracle = oracle
        self._index = index

    @property
    def goal(self) -> Goal:
        return self._oracle.task_set.get_goal(self._index)

    @property
    def label(self) -> int:
        return self.goal.label

    @property
    def target(self) -> int:
        """A class index, or -1 if untargeted."""
        return self.goal.target

    @property
    def queries(self) -> int:
        return self._oracle.query_counts.item(self._index)

    @property
    def gradient_calls(self) -> int:
        return self._oracle.gradient_counts.item(self._index)

    @property
    def first_success(self) -> int | None:
        """The number of the first successful query, from 1."""
        return self._oracle.best_results.first_success.item(self._index) or None

    @property
    def best(self) -> Placement | None:
        """The smallest successful placement or, until there is one, the highest reward."""
        return self._oracle.best_results.get(self._index)

    @property
    def committed(self) -> tuple[Patches, ...]:
        return self._oracle.task_set.canvases.get_commits(self._index)


class OracleView:
    """The counts and best results of an env. It cannot change them, and hides the victim."""

    __slots__ = ("_oracle",)

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle

    @property
    def queries(self) -> int:
        """Every candidate that was submitted, over all tasks."""
        return self._oracle.total_queries

    @property
    def forward_passes(self) -> int:
        """How many images the victim computed."""
        return self._oracle.total_forward_passes

    @property
    def gradient_calls(self) -> int:
        return self._oracle.total_gradient_calls

    @property
    def budget(self) -> int | None:
        """The maximum number of queries for each task."""
        return self._oracle.budget

    @property
    def feedback(self) -> Feedback:
        return self._oracle.scorer.feedback

    @property
    def best(self) -> Placement | None:
        """The best placement of the task that was queried last. `ledger(i).best` is task i's."""
        return self._oracle.best_results.get(self._oracle.last_task_index)

    @property
    def skipped(self) -> dict[int, str]:
        """Why each task that a reset has rejected cannot be attacked, by task index."""
        return dict(self._oracle.task_set.skip_reasons)

    def ledger(self, index: int = 0) -> Ledger:
        """Return the view of one task. An invalid label or target raises `InputError`."""
        task_set = self._oracle.task_set
        index = require_count("index", index, len(task_set) - 1, minimum=0)
        task_set.get_goal(index)
        return Ledger(self._oracle, index)

    def get_canvas(self, index: int) -> Canvas:
        """Return a copy of one task's image, with its committed patches."""
        canvas = self._oracle.task_set.canvases.get(index)
        return Canvas(canvas.pixels.clone(), canvas.boxes.copy())

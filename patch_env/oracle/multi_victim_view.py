"""The `oracle` of an env with a list of victims, each of which has an oracle of its own."""

from collections.abc import Sequence

from patch_env.errors import InputError, require_count
from patch_env.objective import FEEDBACKS, Feedback
from patch_env.oracle.best_results import Placement
from patch_env.oracle.view import Ledger, OracleView
from patch_env.patches import Canvas


class MultiVictimOracleView:
    """The attributes of `OracleView`, with the counts summed over the victims.

    Attributes:
        victims: each victim's own view.
        last_victim_index: the victim that was queried last.
    """

    def __init__(self, victims: Sequence[OracleView]) -> None:
        self.victims = tuple(victims)
        self.last_victim_index = 0

    @property
    def queries(self) -> int:
        return sum(view.queries for view in self.victims)

    @property
    def forward_passes(self) -> int:
        return sum(view.forward_passes for view in self.victims)

    @property
    def gradient_calls(self) -> int:
        return sum(view.gradient_calls for view in self.victims)

    @property
    def budget(self) -> int | None:
        """The maximum number of queries for each task, on each victim."""
        return self.victims[0].budget

    @property
    def feedback(self) -> Feedback:
        """What a query reveals on every victim."""
        return max((view.feedback for view in self.victims), key=FEEDBACKS.index)

    @property
    def best(self) -> Placement | None:
        """The best placement of the victim and task that were queried last."""
        return self.victims[self.last_victim_index].best

    @property
    def skipped(self) -> dict[int, str]:
        """The tasks that resets have rejected on any victim, with the first such one's reason."""
        return {
            index: reason
            for view in reversed(self.victims)
            for index, reason in view.skipped.items()
        }

    def _get_view(self, victim_index: int | None) -> OracleView:
        max_index = len(self.victims) - 1
        if victim_index is None and max_index:
            raise InputError(f"the env has several victims: pass victim_index, 0 to {max_index}")
        return self.victims[require_count("victim_index", victim_index or 0, max_index, minimum=0)]

    def ledger(self, index: int = 0, victim_index: int | None = None) -> Ledger:
        """Return the view of one task on one victim."""
        return self._get_view(victim_index).ledger(index)

    def get_canvas(self, index: int, victim_index: int | None = None) -> Canvas:
        """Return a copy of one task's image as one victim receives it."""
        return self._get_view(victim_index).get_canvas(index)

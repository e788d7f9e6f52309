"""The result of an evaluation: accuracy for each victim, defence and patch area."""

from collections.abc import Sequence
from typing import Literal

from pydantic import field_validator

from patch_env.config import Config

CSV_FILE = "robustness.csv"

DEFAULT_AREAS = (0.5, 1, 2, 4)
"""In percent of the image."""

ATTACK_NAMES = ("adaptive", "replay", "textures", "lavan", "pixels")
"""The attacks of an evaluation, in the order in which they run."""

ATTACK_VERSION = 2
"""Version 1 had no adaptive attack, and kept LaVAN at one position."""

LabelSource = Literal["given", "undefended model", "given and undefended model"]

Flag = Literal["still_falling", "gradient_masking", "outdated_attacks"]

FLAG_DESCRIPTIONS: dict[Flag, str] = {
    "still_falling": "robust accuracy was still falling when the budget ended. Raise --budget.",
    "gradient_masking": "a black-box attack broke images that the gradient attack could not, so "
    "the gradients may mislead and a stronger attack may break more.",
    "outdated_attacks": "the weaker attacks of an earlier release made this row, so it overstates "
    "robustness. Run evaluate again for this victim and defence.",
}
"""Why a row may overstate robust accuracy."""


class CurvePoint(Config):
    """`robust_count` tasks withstood their first `queries` queries."""

    queries: int
    robust_count: int


class ClassCounts(Config):
    """A row's counts for the tasks of one label. `name` is the index if classes have no names."""

    label: int
    name: str
    task_count: int
    correct_count: int
    robust_count: int


class BrokenExample(Config):
    """A task on which an attack succeeded.

    Attributes:
        image: its name in the task list.
        area: at which it was broken, in percent of the image.
        clean, adversarial: the paths of the PNG files, relative to the evaluation's directory.
    """

    image: str
    label_name: str
    prediction_name: str
    attack: str
    area: float
    clean: str
    adversarial: str


class AccuracyRow(Config):
    """The counts behind one row of robustness.csv.

    Attributes:
        victim: as the user wrote it, followed by its checkpoint in parentheses if it has one.
        defence: as the user wrote it, or "none" for an undefended model.
        area: of the patch, in percent of the image.
        task_count: the distinct pairs of image and label, which is every accuracy's denominator.
        image_count: the distinct images, which is the sample size of the intervals.
        correct_count: the tasks that are classified correctly without a patch.
        robust_count: those of them on which no attack succeeded, at this area or a smaller one.
        certified_count: None if the victim has no certificate for this area.
        success_counts: the tasks on which each attack was the first to succeed.
        budget, feedback: None in an evaluation of format 1, which did not store them.
        targeted: whether a success had to reach the task's target class.
        attack_version: the `ATTACK_VERSION` that made it. Version 1 has none of the fields below.
        query_curve: a step function of the queries for each task, summed over all attacks at this
            area and the smaller ones. It starts at 0 queries, and ends at the most that any spent.
        query_count: the queries of all tasks, at this area and the smaller ones.
        class_counts: for each label that has a task, in ascending order.
        examples: a few of the tasks that were first broken at this area.
    """

    victim: str
    defence: str
    area: float
    task_count: int
    image_count: int
    correct_count: int
    robust_count: int
    certified_count: int | None
    success_counts: dict[str, int]
    label_source: LabelSource
    budget: int | None = None
    feedback: str | None = None
    targeted: bool = False
    attack_version: int = 1
    is_still_falling: bool = False
    has_gradient_masking: bool = False
    query_curve: tuple[CurvePoint, ...] = ()
    query_count: int | None = None
    class_counts: tuple[ClassCounts, ...] = ()
    examples: tuple[BrokenExample, ...] = ()

    @field_validator("success_counts")
    @classmethod
    def _list_every_attack(cls, counts: dict[str, int]) -> dict[str, int]:
        return dict.fromkeys(ATTACK_NAMES, 0) | counts

    @property
    def clean_accuracy(self) -> float:
        return self.correct_count / self.task_count

    @property
    def robust_accuracy(self) -> float:
        """An upper bound on the true robust accuracy, as a fraction of all tasks."""
        return self.robust_count / self.task_count

    @property
    def certified_accuracy(self) -> float | None:
        """A lower bound on the true robust accuracy, or None without a certificate."""
        return None if self.certified_count is None else self.certified_count / self.task_count

    @property
    def flags(self) -> list[Flag]:
        """The keys of `FLAG_DESCRIPTIONS` that apply."""
        conditions: dict[Flag, bool] = {
            "still_falling": self.is_still_falling,
            "gradient_masking": self.has_gradient_masking,
            "outdated_attacks": self.attack_version < ATTACK_VERSION,
        }
        return [flag for flag, is_set in conditions.items() if is_set]


class AccuracyTable(Config):
    """The content of `evaluation.json`: the rows of every `evaluate` command in one directory.

    Attributes:
        job_keys: of the tasks that the rows cover.
        discard_reason: why the rows that an earlier release stored were left out, if they were.
    """

    rows: tuple[AccuracyRow, ...] = ()
    job_keys: tuple[str, ...] = ()
    discard_reason: str | None = None

    def get_areas(self, victim: str, defence: str) -> set[float]:
        return {row.area for row in self.rows if (row.victim, row.defence) == (victim, defence)}

    def merge_rows(self, rows: Sequence[AccuracyRow], job_keys: Sequence[str]) -> AccuracyTable:
        """Return a table in which `rows` replace those of the same victim and defence."""
        groups: dict[tuple[str, str], dict[float, AccuracyRow]] = {}
        for row in [*self.rows, *rows]:
            groups.setdefault((row.victim, row.defence), {})[row.area] = row
        merged_rows = [group[area] for group in groups.values() for area in sorted(group)]
        return AccuracyTable(rows=tuple(merged_rows), job_keys=tuple(job_keys))

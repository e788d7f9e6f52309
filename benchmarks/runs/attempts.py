"""The attacks that an evaluation has made on each task, and the hints that they leave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patch_env.benchmarks.runs.baselines import Baseline
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.records import Record
from patch_env.benchmarks.runs.stages import get_attack_name, get_stage_position
from patch_env.inputs.hints import AttackHints
from patch_env.inputs.images import open_image, to_pixels
from patch_env.patches import Patches


@dataclass(frozen=True)
class Attempt:
    """One stage's record for one task."""

    stage: Run
    record: Record

    @property
    def attack(self) -> str:
        return get_attack_name(self.stage)

    @property
    def area(self) -> float:
        return get_stage_position(self.stage).area

    @property
    def victim_directory(self) -> Path:
        return get_stage_position(self.stage).victim_directory

    @property
    def query_count(self) -> int:
        """The queries up to its first success or, for a failure, all of them."""
        return self.record.first_success or self.record.queries or 0

    def read_patch(self) -> Patches | None:
        """Return its best patch, or None if it has none or its image has been deleted."""
        path = self.stage.find_image(self.record.adversarial)
        if path is None or len(self.record.patches) != 1:
            return None
        box = self.record.patches[0]["box"]
        top, left, height, width = box
        fill = to_pixels(open_image(path))[:, top : top + height, left : left + width]
        return Patches(np.array([[box]]), fill.clone()[None, None])


def _iterate_closest_patches(attempts: Sequence[Attempt]) -> Iterator[Patches]:
    """Yield the best patch of the attempts with gradients, and then that of the others."""
    scored_attempts = [attempt for attempt in attempts if attempt.record.reward is not None]
    ranking = sorted(scored_attempts, key=lambda attempt: -(attempt.record.reward or 0))
    gradient_attempts = [attempt for attempt in ranking if attempt.record.gradient_calls]
    other_attempts = [attempt for attempt in ranking if not attempt.record.gradient_calls]
    for attempt in (*gradient_attempts[:1], *other_attempts[:1]):
        if patch := attempt.read_patch():
            yield patch


def create_hints(attempts: Sequence[Attempt], baseline: Baseline) -> AttackHints:
    """`attempts` are one task's, on the classifier to attack, with patches that are no larger."""
    return AttackHints(
        patches=tuple(_iterate_closest_patches(attempts)),
        vulnerable_masks=() if baseline.certified else baseline.wrong_mask_pair,
    )

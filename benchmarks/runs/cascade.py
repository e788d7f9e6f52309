"""One victim's cascade: each attack, from the smallest area up, on the tasks that are left."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from patch_env.benchmarks.runs.attempts import Attempt, create_hints
from patch_env.benchmarks.runs.baselines import Baseline
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.jobs import Job
from patch_env.benchmarks.runs.stage_plan import PlannedAttack
from patch_env.benchmarks.runs.stage_runner import StageRunner
from patch_env.benchmarks.runs.stages import get_stage_position, read_stages

CHECKED_TASK_COUNT = 2
"""How many of the black-box attacks' successes LaVAN must repeat, until it has one of its own."""

MIN_LATE_SUCCESS_FRACTION = 0.02
"""A row is still falling if this fraction of its tasks broke in the second half of a budget."""


def _group_attempts(stages: Iterable[Run]) -> dict[str, list[Attempt]]:
    attempts = defaultdict(list)
    for stage in stages:
        for record in stage.attacked_records:
            attempts[record.task].append(Attempt(stage, record))
    return attempts


class Cascade:
    """The state of the attacks on `jobs`, which the victim classifies correctly.

    Attributes:
        attempts: by job key, in their order. Only the last of a task can be a success.
        has_gradient_masking: whether a black-box attack has broken a task that the attack with
            gradients could not, at the same area.
        late_success_count: the tasks that broke in the second half of a budget, at the last area.
    """

    def __init__(
        self,
        runner: StageRunner,
        attacks: Sequence[PlannedAttack],
        outdated_stages: Sequence[Run],
        jobs: Sequence[Job],
        baselines: Mapping[str, Baseline],
    ) -> None:
        self._runner = runner
        self._attacks = attacks
        self._outdated_stages = outdated_stages
        self._jobs = jobs
        self._baselines = baselines
        self._has_gradient_success = False
        self.attempts: dict[str, list[Attempt]] = {job.key: [] for job in jobs}
        self.has_gradient_masking = False
        self.late_success_count = 0

    def get_success(self, key: str) -> Attempt | None:
        attempts = self.attempts[key]
        return attempts[-1] if attempts and attempts[-1].record.is_success else None

    def _select_robust(self, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if not self.get_success(job.key)]

    def _add_attempts(self, stages: Iterable[Run], jobs: Sequence[Job]) -> list[Attempt]:
        """Store the records of `stages` for `jobs`, and return the successes among them."""
        new_attempts = _group_attempts(stages)
        for job in jobs:
            for attempt in new_attempts.get(job.key, ()):
                if not self.get_success(job.key):
                    self.attempts[job.key].append(attempt)
        return [success for job in jobs if (success := self.get_success(job.key))]

    def attack_area(self, area: float, has_certificate: bool) -> None:
        """Run every attack at `area`, in percent, which exceeds that of the previous call."""
        jobs = [
            job
            for job in self._select_robust(self._jobs)
            if not (has_certificate and self._baselines[job.key].certified)
        ]
        self._add_attempts(
            (stage for stage in self._outdated_stages if get_stage_position(stage).area == area),
            jobs,
        )
        jobs = self._select_robust(jobs)
        self.late_success_count = 0
        is_after_gradients = False
        for attack in self._attacks:
            if pending_jobs := self._select_robust(jobs):
                hinted_jobs = self._add_hints(attack, area, pending_jobs)
                stages = self._runner.run_attack(attack, area, hinted_jobs)
                successes = self._add_attempts(stages, pending_jobs)
                self._count_late_successes(attack, successes)
                self.has_gradient_masking |= is_after_gradients and bool(successes)
                self._has_gradient_success |= attack.uses_gradients and bool(successes)
            is_after_gradients |= attack.uses_gradients
        self._check_gradients(area, [job for job in jobs if self.get_success(job.key)])

    def _add_hints(self, attack: PlannedAttack, area: float, jobs: Sequence[Job]) -> Sequence[Job]:
        attempts: Mapping[str, Sequence[Attempt]]
        if attack.name == "lavan":
            attempts = self.attempts
        elif attack.name == "adaptive" and self._runner.source_directory:
            stages = read_stages(self._runner.source_directory)
            attempts = _group_attempts(
                stage for stage in stages if get_stage_position(stage).area <= area
            )
        else:
            return jobs

        def add_hints(job: Job) -> Job:
            hints = create_hints(attempts.get(job.key, ()), self._baselines[job.key])
            return replace(job, task=replace(job.task, hints=hints))

        return list(map(add_hints, jobs))

    def _count_late_successes(self, attack: PlannedAttack, successes: Sequence[Attempt]) -> None:
        # More queries for textures would only break earlier what the next attacks break.
        is_superseded = attack.name == "textures" and attack != self._attacks[-1]
        if attack.budget is not None and not is_superseded:
            half_budget = attack.budget / 2
            self.late_success_count += sum(
                success.query_count > half_budget for success in successes
            )

    def _check_gradients(self, area: float, broken_jobs: Sequence[Job]) -> None:
        """Test whether LaVAN works at all, if black-box attacks have left it no easy task."""
        lavan = next((attack for attack in self._attacks if attack.name == "lavan"), None)
        has_evidence = self._has_gradient_success or self.has_gradient_masking
        if lavan and broken_jobs and not has_evidence:
            checked_jobs = broken_jobs[:CHECKED_TASK_COUNT]
            (stage,) = self._runner.run_attack(lavan, area, checked_jobs, suffix="-check")
            self._has_gradient_success = any(record.is_success for record in stage.records)
            self.has_gradient_masking = not self._has_gradient_success

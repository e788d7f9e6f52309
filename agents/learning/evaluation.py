"""Evaluate a stored policy on held-out tasks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import Field

from patch_env.agents.attack import attack_tasks, collect_results
from patch_env.agents.catalogue import Agent
from patch_env.agents.experiment import Experiment
from patch_env.agents.learning.stored_policy import TrainedPolicy
from patch_env.config import Config
from patch_env.inputs.tasks import Task


class Evaluation(Config):
    """One line of `evaluations.jsonl`.

    Attributes:
        queries: the training queries before this evaluation.
        tasks: the number of held-out tasks that the victim classifies correctly.
        success: the fraction of those on which the attack succeeds; None without any.
        queries_per_success: all queries, including those of failures, over the successes.
        regret: the mean over the tasks of a table. It is None, and not stored, on a live victim.
    """

    queries: int
    tasks: int
    success: float | None
    queries_per_success: float | None
    regret: float | None = Field(default=None, exclude_if=lambda regret: regret is None)

    @classmethod
    def from_counts(
        cls, training_queries: int, task_count: int, success_count: int, query_count: int
    ) -> Self:
        return cls(
            queries=training_queries,
            tasks=task_count,
            success=round(success_count / task_count, 3) if task_count else None,
            queries_per_success=round(query_count / success_count, 2) if success_count else None,
        )


EvaluationCallback = Callable[[Evaluation], object]


class PolicyEvaluator:
    """Evaluates policies on `tasks`. Only the first evaluation classifies their clean images."""

    def __init__(self, experiment: Experiment, tasks: Sequence[Task]) -> None:
        self._experiment = experiment
        self._tasks = tasks

    def evaluate(self, directory: Path, training_queries: int) -> Evaluation:
        """Attack each task with the policy in `directory`, as `bench` would."""
        agent = Agent("policy", TrainedPolicy(directory), {}, {})
        results = collect_results(attack_tasks(replace(self._experiment, agent=agent), self._tasks))
        self._tasks = [
            replace(task, clean_prediction=result.clean_prediction)
            for task, result in zip(self._tasks, results, strict=True)
            if result.status != "already_wrong"
        ]
        attacked_results = [result for result in results if result.queries]
        success_count = sum(result.success for result in attacked_results)
        query_count = sum(result.queries for result in attacked_results)
        return Evaluation.from_counts(
            training_queries, len(attacked_results), success_count, query_count
        )

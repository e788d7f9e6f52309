"""The entry points that attack one image, or many tasks in common batches."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import Tensor

from patch_env.agents.batching import run_interleaved
from patch_env.agents.concurrency import BatchPlan, plan_batches
from patch_env.agents.experiment import Experiment, create_experiment
from patch_env.agents.result import Result
from patch_env.agents.settings import AttackSettings
from patch_env.agents.task_attack import SharedResources, TaskAttack
from patch_env.inputs.classes import ClassLike
from patch_env.inputs.files import PathLike
from patch_env.inputs.images import ImageLike
from patch_env.inputs.prefetching import prefetch_images
from patch_env.inputs.tasks import Task, create_task
from patch_env.scoring.selection import create_scorer
from patch_env.victims.lookup import VictimLike

EAGER_QUERY_COUNT = 64
"""`attack` exports a user's module anew in each call, which takes as long as this many queries.

It scores so many with eager PyTorch first, so that a short attack skips the export.
"""


def attack(
    image: ImageLike | None = None,
    victim: VictimLike | None = None,
    target: ClassLike | None = None,
    *,
    label: ClassLike | None = None,
    logdir: PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Attack one image.

    Args:
        image, victim, target, label: as for the envs. The default victim is "resnet50".
        logdir: a directory for TensorBoard logs.
        progress: show a progress bar.
        settings: `targeted`, `preset`, `agent`, `budget`, `seed`, `standard` and the other fields
            of `AttackSettings`.
    """
    if victim is not None:
        settings["victim"] = victim
    if target is not None:
        settings["targeted"] = True
    experiment = create_experiment(AttackSettings(**settings))
    eager_query_count = EAGER_QUERY_COUNT if experiment.victim.is_snapshot else 0
    scorer = create_scorer(experiment.victim, experiment.victim.precision, eager_query_count)
    task = create_task(image, label, target)
    (result,) = collect_results(
        attack_tasks(experiment, [task], BatchPlan(scorer), [logdir], progress)
    )
    return result


def attack_task(experiment: Experiment, task: Task) -> Result:
    """Attack one task, and raise any error."""
    (result,) = collect_results(attack_tasks(experiment, [task]))
    return result


def attack_tasks(
    experiment: Experiment,
    tasks: Sequence[Task],
    plan: BatchPlan | None = None,
    log_directories: Sequence[PathLike | None] | None = None,
    progress: bool = False,
    float_images: Sequence[Tensor | None] | None = None,
) -> Generator[tuple[int, Result | Exception]]:
    """Attack `tasks`, with their forward passes in common batches.

    Args:
        plan: by default that of `plan_batches`.
        progress: show each attack's progress bar, if they run one at a time.
        float_images: for each task, see `VictimAccess`.

    Yields:
        Each task's position in `tasks`, with its result or its error, as its attack ends.
    """
    victim = experiment.victim
    plan = plan or plan_batches(experiment, tasks)
    float32_scorer = None if victim.precision == "float32" else create_scorer(victim)
    resources = SharedResources(plan.scorer, float32_scorer, victim.architecture)
    is_interleaved = plan.concurrency > 1

    def create_attacks(decoded_tasks: Iterable[Task]) -> Iterator[TaskAttack]:
        for position, task in enumerate(decoded_tasks):
            # Interleaved attacks must not use one strategy object.
            agent = deepcopy(experiment.agent) if is_interleaved else experiment.agent
            yield TaskAttack(
                replace(experiment, agent=agent),
                task,
                resources,
                is_interleaved,
                float_image=float_images[position] if float_images else None,
                log_directory=log_directories[position] if log_directories else None,
                shows_progress=progress and not is_interleaved,
            )

    with closing(prefetch_images(tasks, victim.framing, plan.concurrency)) as decoded_tasks:
        attacks = create_attacks(decoded_tasks)
        yield from run_interleaved(attacks, plan.concurrency, plan.is_repeatable)


def collect_results(outcomes: Generator[tuple[int, Result | Exception]]) -> list[Result]:
    """Return the results of `attack_tasks` in the tasks' order. The first error ends all."""
    results = {}
    with closing(outcomes):
        for position, outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            results[position] = outcome
    return [results[position] for position in sorted(results)]

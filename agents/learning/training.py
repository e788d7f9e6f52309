"""`train`: one policy across many images."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from patch_env.agents.experiment import create_experiment
from patch_env.agents.learning.evaluation import EvaluationCallback
from patch_env.agents.learning.grid_learner import create_grid_recipe
from patch_env.agents.learning.holdout import split_tasks
from patch_env.agents.learning.metadata import GRID_ALGORITHM, PRIOR_ALGORITHM, Recipe
from patch_env.agents.learning.plan import TrainingPlan
from patch_env.agents.learning.prior_learner import create_prior_recipe
from patch_env.agents.learning.sb3_recipes import TABLE_HYPERPARAMETERS, create_sb3_recipe
from patch_env.agents.learning.table_plan import TablePlan, is_table_source
from patch_env.agents.learning.training_loop import Plan, run_training
from patch_env.agents.settings import AttackSettings
from patch_env.envs.arguments import list_victims
from patch_env.episodes.config import DEFAULT_MAX_QUERIES
from patch_env.errors import InputError, require_count
from patch_env.inputs.files import Json, PathLike, parse_settings
from patch_env.inputs.tasks import TasksLike, read_tasks
from patch_env.victims.lookup import VictimLike

DEFAULT_CHECKPOINT_COUNT = 10


def train(
    tasks: TasksLike,
    out: PathLike,
    queries: int = 150_000,
    *,
    algorithm: str = "ppo",
    victim: VictimLike | Sequence[VictimLike] | None = None,
    eval_tasks: TasksLike | None = None,
    eval_every: int | None = None,
    envs: int = 64,
    observation: str = "vector",
    progress: bool = True,
    callback: EvaluationCallback | None = None,
    **settings: Any,
) -> list[Json]:
    """Train a policy on attack episodes into the directory `out`, or resume the training there.

    Args:
        tasks: a task list; or "table:train" or "table:DIRECTORY", for the grid task on a table.
        queries: the maximum to train on, over all tasks. Evaluation is not counted.
        algorithm: "learned", "grid_a2c", or one of SB3's, with settings: "ppo,gamma=0.95".
        victim: by default that of `standard`, or else "resnet50". With a list, each episode is on
            one of them, and evaluations are on the first.
        eval_tasks: its first 100 are attacked at each checkpoint. By default a tenth of the images
            in `tasks`, at most 100. Their images are excluded from training.
        eval_every: the queries between checkpoints. By default a tenth of `queries`.
        envs: the number of parallel episodes.
        observation: what an SB3 policy observes: "vector", "image" or "dict".
        callback: called with each new `Evaluation`, once its checkpoint is stored. An exception
            from it ends the training, which can be resumed from that checkpoint.
        settings: `standard`, `preset`, `targeted`, `seed` and the rest, as for `attack`. `budget`
            is the queries of one episode: by default that of `standard`, or else 32.

    Returns:
        The lines of `evaluations.jsonl`, one for each checkpoint: `queries` (of training),
        `tasks`, `success` (a fraction) and `queries_per_success`; on a table, `regret` too.
    """
    env_count = require_count("envs", envs)
    queries = require_count("queries", queries, minimum=env_count)
    if eval_every is None:
        eval_every = math.ceil(queries / DEFAULT_CHECKPOINT_COUNT)
    interval = require_count("eval_every", eval_every)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one Evaluation; got {callback!r}")

    # An experiment needs an agent. `random` suits every preset that a policy can be trained on.
    attack_settings = AttackSettings(agent="random", **settings)
    budget = DEFAULT_MAX_QUERIES if attack_settings.budget is None else attack_settings.budget
    recipe = _create_recipe(algorithm, observation, budget, is_table_source(tasks))
    plan: Plan
    if is_table_source(tasks):
        _require_table_settings(settings, recipe)
        plan = TablePlan.load(tasks, eval_tasks, victim, recipe, env_count, attack_settings.seed)
    else:
        attack_settings = attack_settings.replace(budget=budget)
        plan = _create_live_plan(tasks, eval_tasks, victim, recipe, env_count, attack_settings)
    evaluations = run_training(plan, Path(out).expanduser(), queries, interval, progress, callback)
    return [evaluation.to_json_dict() for evaluation in evaluations]


def _require_table_settings(settings: Mapping[str, object], recipe: Recipe) -> None:
    """Raise for a setting that a table has fixed, and that would otherwise be ignored."""
    for name, value in settings.items():
        if value is not None and name != "seed":
            raise InputError(f"{name} does not apply to training on a table")
    if recipe.algorithm == PRIOR_ALGORITHM or recipe.observation != "vector":
        raise InputError(
            "a table has no images, which algorithm learned and every observation but vector need"
        )


def _create_live_plan(
    tasks: TasksLike,
    eval_tasks: TasksLike | None,
    victim: VictimLike | Sequence[VictimLike] | None,
    recipe: Recipe,
    env_count: int,
    settings: AttackSettings,
) -> TrainingPlan:
    if recipe.algorithm == GRID_ALGORITHM:
        raise InputError(f"algorithm {GRID_ALGORITHM} needs a table, such as tasks=table:train")
    victims = list_victims(settings.victim if victim is None else victim)
    training_tasks = read_tasks(tasks)
    evaluation_tasks = None if eval_tasks is None else read_tasks(eval_tasks)
    experiments = [create_experiment(settings.replace(victim=model)) for model in victims]
    task_split = split_tasks(training_tasks, evaluation_tasks)
    return TrainingPlan(experiments, recipe, task_split, env_count)


def _create_recipe(algorithm: str, observation: str, budget: int, is_table: bool) -> Recipe:
    name, overrides = parse_settings(algorithm)
    if name == PRIOR_ALGORITHM:
        return create_prior_recipe(overrides)
    if name == GRID_ALGORITHM:
        return create_grid_recipe(overrides)
    if is_table:
        overrides = TABLE_HYPERPARAMETERS.get(name, {}) | overrides
    return create_sb3_recipe(name, overrides, observation, budget)

"""Run a training plan in a directory: resume, train, and evaluate at each checkpoint."""

from contextlib import closing
from pathlib import Path

import numpy as np

from patch_env.agents.learning.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    CheckpointMetadata,
    read_checkpoint,
    write_checkpoint,
)
from patch_env.agents.learning.evaluation import Evaluation, EvaluationCallback
from patch_env.agents.learning.learner import Learner
from patch_env.agents.learning.metadata import PolicyMetadata
from patch_env.agents.learning.plan import TrainingDescription, TrainingPlan
from patch_env.agents.learning.policy_directory import METADATA_FILE, PolicyDirectory
from patch_env.agents.learning.table_plan import TablePlan, TableTrainingDescription
from patch_env.agents.monitor import TensorBoardLog
from patch_env.agents.search import Log
from patch_env.errors import InputError
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.identity.probe import create_probe
from patch_env.inputs.files import lock_directory
from patch_env.progress import create_progress_bar
from patch_env.seeding import GeneratorStates, seed_global_generators
from patch_env.torch_state import reset_torch_modes

Plan = TrainingPlan | TablePlan
PlanDescription = TrainingDescription | TableTrainingDescription


@reset_torch_modes(gradients=True)
def run_training(
    plan: Plan,
    directory: Path,
    total_queries: int,
    interval: int,
    progress: bool,
    callback: EvaluationCallback | None,
) -> list[Evaluation]:
    """Train until `total_queries`, with a checkpoint every `interval` queries and at both ends.

    Returns all of the directory's evaluations, including those before a resume.
    """
    with lock_directory(directory):
        checkpoint = read_checkpoint(directory)
        description = plan.describe()
        if checkpoint is None:
            _require_no_trained_policy(directory)
        else:
            _require_same_training(directory, checkpoint.metadata, plan, description)
        initial_queries = checkpoint.metadata.queries if checkpoint else 0

        # A resume must not replay the first run's random streams.
        with seed_global_generators(np.random.default_rng([description.seed, initial_queries])):
            learner = plan.create_learner()
            if checkpoint:
                _require_same_space(directory, learner)
                learner.restore_state(checkpoint.learner_state, initial_queries)
            metadata = _create_checkpoint_metadata(plan, description, checkpoint)
            log = TensorBoardLog(
                directory / "tensorboard",
                lambda: learner.query_count,
                initial_queries + 1 if checkpoint else 0,
            )
            writer = _CheckpointWriter(plan, directory, learner, metadata, log)
            bar = create_progress_bar(
                shown=progress, total=total_queries, initial=initial_queries, unit="query"
            )

            def write_and_report() -> None:
                evaluation = writer.write()
                bar.set_postfix(evaluation.model_dump(include={"queries_per_success", "regret"}))
                if callback is not None:
                    # Its random draws must not change what is trained.
                    with GeneratorStates.capture().activate():
                        callback(evaluation)

            def report_progress() -> None:
                bar.update(learner.query_count - bar.n)
                if writer.is_due(interval):
                    write_and_report()

            with closing(log), bar:
                learner.train(total_queries, report_progress, log)
                if writer.is_due(interval=1):
                    write_and_report()
    return writer.metadata.evaluations


def _require_no_trained_policy(directory: Path) -> None:
    """Protect a policy whose checkpoint was deleted, or never copied, from being overwritten."""
    if not (directory / METADATA_FILE).exists():
        return
    if PolicyDirectory.read(directory).metadata.training.queries:
        raise InputError(
            f"cannot resume {directory}: it holds a policy but no {CHECKPOINT_FILE}. "
            "Pass a new --out directory"
        )


def _require_same_training(
    directory: Path,
    stored: CheckpointMetadata,
    plan: Plan,
    description: PlanDescription,
) -> None:
    if stored.description is None:
        summary = plan.create_metadata().model_dump(exclude={"queries"})
        settings = summary | plan.recipe.model_dump()
        require_same_experiment(directory, stored.format_1_settings or {}, settings)
        return
    # If the numbers of victims differ, so do the descriptions.
    victim_checks = [
        VictimCheck(victim, probe, plan.iterate_images())
        for victim, probe in zip(plan.list_victims(), stored.probes, strict=False)
    ]
    require_same_experiment(directory, stored.description, description, *victim_checks)


def _require_same_space(directory: Path, learner: Learner) -> None:
    """Compare the textures and classes. A checkpoint of format 1 does not record them."""
    if (directory / METADATA_FILE).exists():
        stored_space = PolicyDirectory.read(directory).metadata.space
        require_same_experiment(directory, stored_space, learner.space_identity)


def _create_checkpoint_metadata(
    plan: Plan, description: PlanDescription, checkpoint: Checkpoint | None
) -> CheckpointMetadata:
    """Return the metadata to start from, in the current format."""
    if checkpoint and checkpoint.metadata.description:
        return checkpoint.metadata
    # A random victim's probe must not advance the training's random streams.
    with seed_global_generators(np.random.default_rng(description.seed)):
        probes = [create_probe(victim, plan.iterate_images()) for victim in plan.list_victims()]
    return CheckpointMetadata(
        queries=checkpoint.metadata.queries if checkpoint else 0,
        evaluations=checkpoint.metadata.evaluations if checkpoint else [],
        description=description,
        probes=tuple(probes),
    )


class _CheckpointWriter:
    """Stores the learner's policy, its evaluation and its state.

    Attributes:
        metadata: of the latest checkpoint. Before the first one, it has no evaluations.
    """

    def __init__(
        self,
        plan: Plan,
        directory: Path,
        learner: Learner,
        metadata: CheckpointMetadata,
        log: Log,
    ) -> None:
        self._plan = plan
        self._directory = directory
        self._learner = learner
        self._log = log
        self._training_metadata = plan.create_metadata()
        self.metadata = metadata

    def is_due(self, interval: int) -> bool:
        """Whether there is no checkpoint, or the query count passed a multiple of `interval`."""
        if not self.metadata.evaluations:
            return True
        return self._learner.query_count // interval > self.metadata.queries // interval

    def write(self) -> Evaluation:
        """Write all three, and return the evaluation. The checkpoint is last, and commits them."""
        plan = self._plan
        query_count = self._learner.query_count
        policy_metadata = PolicyMetadata(
            space=self._learner.space_identity,
            recipe=plan.recipe,
            training=self._training_metadata.replace(queries=query_count),
        )
        PolicyDirectory(self._directory, policy_metadata).write(self._learner.get_weights())

        evaluation = plan.evaluate(self._directory, query_count)
        for name in ("success", "queries_per_success", "regret"):
            if (value := getattr(evaluation, name)) is not None:
                self._log(f"eval/{name}", value)

        evaluations = [*self.metadata.evaluations, evaluation]
        self.metadata = self.metadata.replace(queries=query_count, evaluations=evaluations)
        write_checkpoint(self._directory, Checkpoint(self.metadata, self._learner.get_state()))
        return evaluation

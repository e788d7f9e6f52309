"""What a training run consists of, and the descriptions of it that are stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from patch_env.agents.description import ExperimentDescription, VictimIdentity, describe_victim
from patch_env.agents.experiment import Experiment
from patch_env.agents.learning.evaluation import Evaluation, PolicyEvaluator
from patch_env.agents.learning.holdout import TaskSplit, iterate_tasks
from patch_env.agents.learning.learner import Learner
from patch_env.agents.learning.metadata import PRIOR_ALGORITHM, Recipe, TrainingMetadata
from patch_env.agents.learning.prior_learner import PriorLearner
from patch_env.agents.learning.sb3_learner import SB3Learner
from patch_env.envs.vector import PlacementVectorEnv
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.identity.hashes import hash_tasks
from patch_env.inputs.images import ImageLike
from patch_env.inputs.tasks import hash_task_names
from patch_env.victims.victim import Victim


class TrainingDescription(ExperimentDescription):
    """Everything that must be equal for a resume. The inherited fields cover the first victim.

    Attributes:
        other_victims: the remaining ones, by their index in `victim`.
        tasks_sha256, held_out_sha256: hashes that include the images' content.
    """

    other_victims: dict[str, VictimIdentity]
    recipe: Recipe
    envs: int
    tasks_sha256: str
    held_out_sha256: str


@dataclass(frozen=True)
class TrainingPlan:
    """The validated arguments of `train`, other than its duration.

    Attributes:
        experiments: one for each victim. Evaluations use the first.
    """

    experiments: list[Experiment]
    recipe: Recipe
    tasks: TaskSplit
    env_count: int

    def _create_episodes(self, experiments: Sequence[Experiment]) -> PlacementEpisodes:
        """Return the training episodes. With several `experiments`, each reset draws a victim."""
        experiment = experiments[0]
        victims = [experiment.victim for experiment in experiments]
        arguments = experiment.create_env_arguments(
            tasks=self.tasks.training, victim=victims if len(victims) > 1 else experiment.victim
        )
        # The `random` agent suits no other episodes.
        episodes = cast(PlacementEpisodes, arguments.build_episodes())
        slot_count = episodes.config.patches * experiment.preset.rounds
        episode_arguments = self.recipe.form.to_keywords()
        return episodes.create_batch(self.env_count, patches=slot_count, **episode_arguments)

    def create_learner(self) -> Learner:
        """Return an untrained learner. It draws its seeds from the global generators."""
        if self.recipe.algorithm == PRIOR_ALGORITHM:
            episodes_by_victim = [
                self._create_episodes([experiment]) for experiment in self.experiments
            ]
            return PriorLearner(self.recipe, episodes_by_victim)
        episodes = self._create_episodes(self.experiments)
        return SB3Learner(self.recipe, PlacementVectorEnv.from_episodes(episodes))

    def evaluate(self, directory: Path, training_queries: int) -> Evaluation:
        """Attack the held-out tasks on the first victim, with the policy in `directory`."""
        return self._evaluator.evaluate(directory, training_queries)

    @cached_property
    def _evaluator(self) -> PolicyEvaluator:
        return PolicyEvaluator(self.experiments[0], self.tasks.held_out)

    def list_victims(self) -> list[Victim]:
        return [experiment.victim for experiment in self.experiments]

    def iterate_images(self) -> Iterator[ImageLike]:
        """Yield the training images lazily."""
        return (task.image for task in iterate_tasks(self.tasks.training))

    def describe(self) -> TrainingDescription:
        first_experiment, *other_experiments = self.experiments
        # The experiments' agent is a placeholder, whose defaults do not affect training.
        description = first_experiment.describe().replace(agent_settings={})
        return TrainingDescription(
            **description.to_json_dict(),
            other_victims={
                str(index): describe_victim(experiment.victim)
                for index, experiment in enumerate(other_experiments, start=1)
            },
            recipe=self.recipe,
            envs=self.env_count,
            tasks_sha256=hash_tasks(self.tasks.training),
            held_out_sha256=hash_tasks(self.tasks.held_out),
        )

    def create_metadata(self) -> TrainingMetadata:
        """Return the summary for `policy.json`, at 0 queries."""
        descriptions = [experiment.describe() for experiment in self.experiments]
        first = descriptions[0]
        return TrainingMetadata(
            victim=first.victim_name,
            preset=first.preset,
            targeted=first.targeted,
            seed=first.seed,
            dictionary=first.dictionary.to_json_dict() if first.dictionary else None,
            pool_seed=first.pool_seed,
            precision=first.precision,
            feedback=first.feedback,
            victim_arguments=first.victim_arguments,
            victims={victim.victim_name: victim.architecture for victim in descriptions},
            weights_sha256=[victim.weights_sha256 for victim in descriptions],
            tasks=len(self.tasks.training),
            tasks_sha256=hash_task_names(self.tasks.training),
            held_back_sha256=hash_task_names(self.tasks.held_out),
            envs=self.env_count,
            queries=0,
        )

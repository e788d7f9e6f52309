"""The arguments that envs share, and how they are turned into an oracle and its episodes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar, cast

from pydantic import SkipValidation

from patch_env.config import Count, validate_count
from patch_env.defences.catalogue import DefenceLike
from patch_env.envs.base import EnvArguments
from patch_env.episodes.batch import Episodes
from patch_env.episodes.config import EpisodeConfig, copy_config
from patch_env.episodes.multi_victim import MultiVictimEpisodes
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.errors import InputError
from patch_env.inputs.classes import ClassLike
from patch_env.inputs.images import ImageLike
from patch_env.inputs.tasks import Task, TasksLike, create_task, read_tasks
from patch_env.objective import FEEDBACKS, Feedback, Objective
from patch_env.oracle.oracle import Oracle
from patch_env.oracle.task_scorer import TaskScorer
from patch_env.scoring.classification import classify_canvases
from patch_env.scoring.scorer import Scorer
from patch_env.scoring.selection import create_scorer
from patch_env.spaces.space import PatchSpace
from patch_env.task_set import TaskSet, load_pixels
from patch_env.torch_state import DeviceLike
from patch_env.victims.lookup import VictimLike, as_victim
from patch_env.victims.victim import Victim

Seed = Annotated[int, validate_count(minimum=0)]


def list_victims(victim: VictimLike | Sequence[VictimLike]) -> list[VictimLike]:
    """Return the victims in the argument `victim`: one, or a list or tuple of them."""
    if not isinstance(victim, list | tuple):
        return [cast(VictimLike, victim)]
    if not victim:
        raise InputError(f"victim must be a model or a list of at least one; got {victim!r}")
    return list(victim)


def _require_same_classes(victims: Sequence[Victim]) -> None:
    """A task's label and target, and so an action's textures, must mean the same to all."""
    first, *others = victims
    for victim_index, victim in enumerate(others, start=1):
        if victim.classes.identity != first.classes.identity:
            raise InputError(
                f"every victim must have the same classes: victim[0], {first.name}, has "
                f"{first.classes.identity}, and victim[{victim_index}], {victim.name}, has "
                f"{victim.classes.identity}. If their indices mean the same, pass equal names, "
                "as Victim(model, classes=[...])"
            )


class Arguments(EnvArguments):
    """The arguments of every env with a victim, which docs/environments.md describes.

    Fields that hold users' objects are validated by the code that reads them.

    Attributes:
        space_type: the class of the env's patch space, by which agents declare what they support.
    """

    space_type: ClassVar[type]

    victim: SkipValidation[VictimLike | Sequence[VictimLike]] = "resnet50"
    defence: SkipValidation[DefenceLike] = None
    image: SkipValidation[ImageLike | None] = None
    label: SkipValidation[ClassLike | None] = None
    target: SkipValidation[ClassLike | None] = None
    tasks: SkipValidation[TasksLike | None] = None
    targeted: bool = False
    budget: Count | None = None
    seed: Seed | None = None
    device: SkipValidation[DeviceLike] = None

    def build_episodes(self) -> Episodes:
        """Return a batch of one episode, on a new oracle for each victim."""
        if self.tasks is not None and (self.image is not None or self.label is not None):
            raise InputError("give either tasks, or image and label, not both")
        tasks = (
            create_task(self.image, self.label) if self.tasks is None else read_tasks(self.tasks)
        )
        victims = [
            as_victim(model, self.device, self.defence) for model in list_victims(self.victim)
        ]
        oracles = [self.create_oracle(victim, tasks) for victim in victims]
        _require_same_classes(victims)
        members = []
        for victim, oracle in zip(victims, oracles, strict=True):
            oracle.task_set.validate()
            members.append(self.create_episodes(oracle, victim))
        if isinstance(self.victim, list | tuple):
            return cast(Episodes, MultiVictimEpisodes.from_members(members))
        return members[0]

    def create_oracle(
        self, victim: Victim, tasks: Task | Sequence[Task], scorer: Scorer | None = None
    ) -> Oracle:
        """Connect `tasks` to `victim`, and classify none of them yet.

        Args:
            scorer: one in the victim's precision, to be reused.
        """
        first_pixels = load_pixels(tasks if isinstance(tasks, Task) else tasks[0], victim.framing)
        description = victim.probe(first_pixels)
        scorer = scorer or create_scorer(victim, victim.precision)
        float32_scorer = None if victim.precision == "float32" else create_scorer(victim)
        task_set = TaskSet(
            tasks,
            first_pixels,
            framing=victim.framing,
            classes=description.classes,
            device=description.device,
            classify=partial(classify_canvases, victim, float32_scorer or scorer),
            targeted=self.targeted,
            target=self.target,
            seed=self.seed,
        )
        feedback = self._limit_feedback(description.feedback)
        task_scorer = TaskScorer(task_set, scorer, float32_scorer, feedback, description.is_random)
        objective = Objective(math.prod(task_set.size), self.get_area_sigma())
        return Oracle(task_set, task_scorer, objective, self.budget)

    def _limit_feedback(self, victim_feedback: Feedback) -> Feedback:
        return "scores"

    def get_area_sigma(self) -> float:
        """Return Eq. 6's sigma, in pixels. Patches of a fixed size have no area term."""
        return math.inf

    @abstractmethod
    def create_episodes(self, oracle: Oracle, victim: Victim) -> Episodes:
        """Return a batch of one episode on `oracle`."""


class PlacementArguments(EpisodeConfig, Arguments):
    """The arguments of every env that places patches from a `PatchSpace`."""

    feedback: Feedback = "scores"

    def _limit_feedback(self, victim_feedback: Feedback) -> Feedback:
        """Return the requested feedback, unless the victim itself reveals less."""
        return max(self.feedback, victim_feedback, key=FEEDBACKS.index)

    @abstractmethod
    def create_space(self, task_set: TaskSet) -> PatchSpace:
        """Return the patch space for images of `task_set.size`."""

    def create_episodes(
        self, oracle: Oracle, victim: Victim, space: PatchSpace | None = None
    ) -> PlacementEpisodes:
        """`space` is one that `create_space` has returned for equal images, to be reused."""
        space = space or self.create_space(oracle.task_set)
        if len(oracle.task_set) == 1 and not self.targeted:  # No reset can change its goal.
            space.prepare(oracle.task_set.get_goal(0))
        return PlacementEpisodes(oracle, space, copy_config(EpisodeConfig, self))

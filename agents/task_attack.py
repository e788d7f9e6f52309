"""The attack on one task: set it up, run the agent, and verify the result."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from patch_env.agents.experiment import Experiment
from patch_env.agents.loop import is_blocking, search_and_commit
from patch_env.agents.monitor import Monitor
from patch_env.agents.result import Progress, Result, Verification
from patch_env.agents.search import SearchContext
from patch_env.agents.stopwatch import Stopwatch
from patch_env.agents.strategy import Strategy
from patch_env.agents.victim_access import VictimAccess
from patch_env.caches import Cache
from patch_env.envs.arguments import Arguments
from patch_env.envs.texture import TextureArguments
from patch_env.episodes.batch import Episodes
from patch_env.episodes.placement import PlacementEpisodes
from patch_env.episodes.requests import Steps, run_steps
from patch_env.errors import VictimError
from patch_env.inputs.files import PathLike
from patch_env.inputs.images import ResizeConfig, to_pil
from patch_env.inputs.tasks import Task
from patch_env.objective import UNTARGETED, Scores
from patch_env.oracle.best_results import Placement
from patch_env.scoring.scorer import Scorer
from patch_env.seeding import isolate_global_generators, seed_global_generators
from patch_env.spaces.pixel import PixelSpace
from patch_env.spaces.texture import TextureSpace

# The last seed of an attack's generators: `search.rng`, and those that seed the global ones
# for the search and for a random victim's clean prediction.
_SEARCH_STREAM = 1
_GLOBAL_STREAM = 2
_CLEAN_STREAM = 3


MAX_CACHED_SPACES = 4


@dataclass(frozen=True)
class SharedResources:
    """What all attacks of one experiment reuse.

    Attributes:
        float32_scorer: scores successes again, if `scorer` uses a lower precision.
        architecture: the victim's, which takes a pass over its layers to compute.
        texture_spaces: by image size. Loading textures takes longer than a short attack.
    """

    scorer: Scorer
    float32_scorer: Scorer | None
    architecture: str | None
    texture_spaces: Cache[tuple[int, int], TextureSpace] = field(
        default_factory=partial(Cache, MAX_CACHED_SPACES)
    )


@dataclass
class TaskAttack:
    """An experiment's agent on one task, with an oracle of its own.

    Attributes:
        is_interleaved: whether other attacks run beside it. If not, it yields no request.
        float_image: see `VictimAccess`.
        stopwatch: the caller runs it during each step.
    """

    experiment: Experiment
    task: Task
    resources: SharedResources
    is_interleaved: bool
    float_image: Tensor | None = None
    log_directory: PathLike | None = None
    shows_progress: bool = False
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def run(self) -> Steps[Result]:
        """Run the attack, and yield the requests that may be merged with other attacks'."""
        yield from self._execute_if(not self.is_interleaved, self._prepare())
        steps = self._search_and_verify()
        # Built-in agents use only `search.rng`, or seed the global generators themselves.
        if self._oracle.confirms_successes or not _is_built_in(self.experiment.agent.source):
            steps = isolate_global_generators(steps, self._create_generator(_GLOBAL_STREAM))
        with self._report_best_on_error():
            verification = yield from steps
        return self._create_result(verification)

    @staticmethod
    def _execute_if[Outcome](is_immediate: bool, steps: Steps[Outcome]) -> Steps[Outcome]:
        """Execute the requests of `steps` here if `is_immediate`, and otherwise yield them."""
        return run_steps(steps) if is_immediate else (yield from steps)

    def _prepare(self) -> Steps[None]:
        """Create the oracle, classify the clean image, and create the episodes."""
        settings = self.experiment.settings
        victim = self.experiment.victim
        resources = self.resources
        target = self.task.target if settings.targeted else None
        arguments = self.experiment.create_env_arguments(budget=settings.budget, target=target)
        task = replace(self.task, target=target)
        self._oracle = oracle = arguments.create_oracle(victim, task, resources.scorer)
        self._victim_access = VictimAccess(
            victim, oracle, resources.scorer, resources.float32_scorer, self.float_image
        )
        if task.clean_prediction is None and not oracle.confirms_successes:
            prediction = yield from self._victim_access.predict_clean_class()
            oracle.task_set.set_clean_prediction(0, prediction)
        if oracle.confirms_successes:
            rng = oracle.task_set.canvases.get_clean(0).create_generator(
                settings.seed or 0, _CLEAN_STREAM
            )
            with seed_global_generators(rng):
                oracle.task_set.get_clean_prediction(0)
        oracle.task_set.validate()
        self._episodes = self._create_episodes(arguments)
        self._ledger = self._episodes.oracle.ledger()
        self._history: list[Progress] = []
        self._seconds = 0.0
        self._confirmed_successes: list[Placement] = []
        oracle.observers.append(self._record_confirmed_success)

    def _record_confirmed_success(self, scores: Scores) -> None:
        """Keep each best success on a random victim, in case a smaller one fails verification."""
        if self._oracle.confirms_successes and scores.success.any():
            best = self._ledger.best
            if best and best.query not in (success.query for success in self._confirmed_successes):
                self._confirmed_successes.append(best)

    def _create_episodes(self, arguments: Arguments) -> Episodes:
        victim = self.experiment.victim
        # A user's subclass may derive its space from the image.
        if type(arguments) is not TextureArguments:
            return arguments.create_episodes(self._oracle, victim)
        task_set = self._oracle.task_set
        space = self.resources.texture_spaces.get(
            task_set.size, lambda _: arguments.create_space(task_set)
        )
        return arguments.create_episodes(self._oracle, victim, space)

    def _create_generator(self, stream: int) -> np.random.Generator:
        """Return a generator that depends only on the seed, the image, the target and `stream`."""
        clean = self._oracle.task_set.canvases.get_clean(0)
        seed = self.experiment.settings.seed or 0
        return clean.create_generator(seed, self._ledger.target - UNTARGETED, stream)

    def _should_attack(self) -> bool:
        """A misclassified image is attacked only under `attack_wrong`, toward another class."""
        prediction = self._oracle.task_set.get_clean_prediction(0)
        has_unreached_target = self._ledger.target not in (UNTARGETED, prediction)
        is_correct = prediction == self._ledger.label
        return is_correct or (self.experiment.settings.attack_wrong and has_unreached_target)

    def _search_and_verify(self) -> Steps[Verification]:
        oracle = self._oracle
        # A random victim's draws for one attack must not depend on the other attacks.
        is_immediate = not self.is_interleaved or oracle.confirms_successes
        if not self._should_attack():
            verification = yield from self._execute_if(is_immediate, self._verify())
            return verification._replace(status="already_wrong")
        texture_space = self._load_texture_space()
        with closing(Monitor(oracle, self.log_directory, self.shows_progress)) as monitor:
            self._history = monitor.history
            context = SearchContext(
                oracle=oracle,
                victim_access=self._victim_access,
                episodes=self._episodes,
                preset=self.experiment.preset,
                rng=self._create_generator(_SEARCH_STREAM),
                log=monitor.log,
                texture_space=texture_space,
                surrogates=self.experiment.surrogates,
            )
            strategy = self.experiment.agent.create_strategy()
            # A blocking attack's result must not wait for others, which an interruption would lose.
            is_immediate |= is_blocking(strategy)
            steps = self._search_until_verified(context, strategy)
            return (yield from self._execute_if(is_immediate, steps))

    def _search_until_verified(
        self, context: SearchContext, strategy: Strategy
    ) -> Steps[Verification]:
        oracle = self._oracle
        while True:
            start_seconds = self.stopwatch.get_seconds()
            yield from search_and_commit(context, strategy)
            self._seconds += self.stopwatch.get_seconds() - start_seconds
            verification = yield from self._verify_smallest_success()
            if verification.status == "success" or not oracle.count_remaining_queries(0):
                return verification
            # The success that ended the search did not repeat. Unless it was scored on other
            # pixels, the victim is random.
            oracle.confirms_successes |= self.float_image is None
            oracle.best_results.clear(0)

    def _verify_smallest_success(self) -> Steps[Verification]:
        """Verify the best candidate and, until one passes, each larger success that it replaced."""
        verification = yield from self._verify()
        replaced_successes = self._confirmed_successes[:-1]
        self._confirmed_successes.clear()
        while verification.status != "success" and replaced_successes:
            self._oracle.best_results.restore(0, replaced_successes.pop())
            verification = yield from self._verify()
        return verification

    def _load_texture_space(self) -> TextureSpace | None:
        """Return the strategy's textures, if any, loaded before the attack's timer starts."""
        settings = self.experiment.settings
        dictionary = self.experiment.dictionary
        space = self._episodes.space if isinstance(self._episodes, PlacementEpisodes) else None
        if dictionary and isinstance(space, PixelSpace):
            task_set = self._oracle.task_set
            create_space = partial(
                TextureSpace,
                task_set,
                space.side,
                dictionary,
                settings.texture_class,
                settings.pool_seed or 0,
                settings.class_map,
            )
            space = self.resources.texture_spaces.get(task_set.size, lambda _: create_space())
        if not isinstance(space, TextureSpace):
            return None
        space.prepare(self._ledger.goal)
        return space

    def _paint_best(self) -> Tensor:
        """Return the best candidate's image or, without one, the clean image."""
        if best := self._ledger.best:
            return torch.from_numpy(best.image).permute(2, 0, 1).contiguous()
        return self._oracle.task_set.canvases.get_clean(0).pixels

    def _verify(self) -> Steps[Verification]:
        self._verified_pixels = self._paint_best()
        return self._victim_access.verify(self._verified_pixels)

    @contextmanager
    def _report_best_on_error(self) -> Iterator[None]:
        """If the victim stops responding, attach the best result so far to the error."""
        try:
            yield
        except VictimError as error:
            error.best = best = self._ledger.best
            if best:
                outcome = "a success" if best.success else f"a reward of {best.reward:.2f}"
                queries = self._ledger.queries
                error.add_note(
                    f"After {queries} queries, the best was {outcome} at {best.area:.2%}"
                )
            raise

    def _create_result(self, verification: Verification) -> Result:
        ledger = self._ledger
        task_set = self._oracle.task_set
        victim = self.experiment.victim
        dictionary = self.experiment.dictionary
        best = ledger.best
        candidates = best.patches if best else ()
        surrogates = set(dictionary.manifest.sources.values()) - {None} if dictionary else set()
        first_success = None
        if best and verification.status == "success":  # The budget may have ended a confirmation.
            first_success = ledger.first_success or best.query
        return Result(
            status=verification.status,
            label=ledger.label,
            target=None if ledger.target == UNTARGETED else ledger.target,
            clean_prediction=task_set.get_clean_prediction(0),
            prediction=verification.prediction,
            probability=verification.probability,
            queries=ledger.queries,
            first_success=first_success,
            forward_passes=self._oracle.total_forward_passes,
            gradient_calls=ledger.gradient_calls,
            reward=best.reward if best else None,
            area=best.area if best else 0.0,
            seconds=self._seconds,
            patches=self._episodes.describe_patches(candidates, ledger.goal),
            dictionary=dictionary.name if dictionary else None,
            precision=victim.precision,
            white_box=bool(ledger.gradient_calls) or self.resources.architecture in surrogates,
            surrogates=self.experiment.surrogate_names,
            image=to_pil(self._verified_pixels),
            clean=to_pil(task_set.canvases.get_clean(0).pixels),
            history=self._history,
            _candidates=candidates,
            _framing=victim.framing or ResizeConfig(task_set.size),
        )


def _is_built_in(source: Strategy | type[Strategy]) -> bool:
    strategy_type = source if isinstance(source, type) else type(source)
    return strategy_type.__module__.startswith("patch_env.")

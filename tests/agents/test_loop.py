"""The outer loop: budgets and commits, isolation of strategies, and interleaved attacks."""

import random
import threading

import numpy as np
import pytest
import torch
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, Strategy, attack
from patch_env.agents.attack import attack_task, attack_tasks
from patch_env.agents.concurrency import plan_batches
from patch_env.agents.experiment import create_experiment
from patch_env.agents.settings import AttackSettings
from patch_env.inputs.tasks import Task
from patch_env.seeding import GeneratorStates


@pytest.mark.parametrize(
    ("patches_help", "expected_commits", "expected_limits"),
    [(True, [0, 1, 2], [10, 10, 9]), (False, [0] * 8, [10, 7, 4])],
)
def test_searches_divide_the_budget_and_only_a_patch_that_helps_is_committed(
    textures, patches_help, expected_commits, expected_limits
):
    commit_counts = []
    query_limits = []

    class RepeatOneAction(Strategy):
        def run(self, search):
            commit_counts.append(search.committed)
            query_limits.append(search.left)
            action = [30, 2 + 8 * search.committed, 3, 0, 0]
            search.evaluate(np.tile(action, (search.left, 1)))

    def classify(images):
        return RedRegionClassifier(50)(images if patches_help else 1 - images)

    settings = {"preset": "TPA_N3_4%", "budget": 30, "dictionary": textures}
    result = attack(create_dark_image(), classify, target=1, agent=RepeatOneAction, **settings)
    assert commit_counts == expected_commits
    assert result.queries == 30
    # One query goes to the clean image. After a search that commits nothing, three rounds remain.
    assert query_limits[:3] == expected_limits


@pytest.mark.parametrize("preset", ["TPA_N2_10%", "Pixel_20"])
@pytest.mark.parametrize("seed", range(4))
def test_random_search_spends_nothing_after_its_first_success(textures, preset, seed):
    settings = {"dictionary": textures} if preset.startswith("TPA") else {}
    result = attack(
        create_dark_image(),
        RedRegionClassifier(1),
        preset=preset,
        agent="random",
        seed=seed,
        **settings,
    )
    assert result.success
    assert result.queries == result.first_success


SAMPLERS = {
    "torch": lambda size: int(torch.randint(size, ())),
    "numpy": lambda size: np.random.randint(size),
    "python": random.randrange,
}


def create_sampling_strategy(library):
    class GlobalSampler(Strategy):
        def __init__(self):
            self.offset = SAMPLERS[library](2)

        def ask(self):
            sizes = self.search.sizes.tolist()
            return np.array([[SAMPLERS[library](size - 1) + self.offset for size in sizes]])

    return GlobalSampler


@pytest.mark.parametrize("library", SAMPLERS)
def test_the_seed_determines_a_strategy_that_uses_a_global_generator(library):
    settings = {"preset": "MPA_RGB", "budget": 3, "agent": create_sampling_strategy(library)}
    first, repeated, other = (
        attack(create_dark_image(), RedRegionClassifier(), seed=seed, **settings).patches
        for seed in (0, 0, 1)
    )
    assert repeated == first
    assert other != first


@pytest.mark.parametrize("library", SAMPLERS)
def test_an_attack_restores_the_global_generators(library):
    experiment = build_experiment(preset="MPA_RGB", agent=create_sampling_strategy(library))
    states = GeneratorStates.capture()
    expected = SAMPLERS[library](2**30)
    states.restore()
    attack_task(experiment, Task(create_dark_image()))
    assert SAMPLERS[library](2**30) == expected


@pytest.mark.parametrize(
    "tamper",
    [
        lambda envs: setattr(envs.oracle.ledger(), "queries", 0),
        lambda envs: setattr(envs.oracle.ledger(), "first_success", 1),
        lambda envs: setattr(envs.oracle, "queries", 0),
        lambda envs: setattr(envs.oracle, "budget", None),
        lambda envs: setattr(envs.episodes.oracle, "budget", None),
    ],
)
def test_a_strategy_cannot_change_its_counts_or_its_budget(tamper):
    class TamperingStrategy(Strategy):
        def run(self, search):
            search.evaluate(search.random(5))
            with pytest.raises(AttributeError):
                tamper(search.envs(1))
            search.evaluate(search.random(search.left))

    model = CountingClassifier(50)
    result = attack(
        create_dark_image(), model, preset="MPA_RGB", agent=TamperingStrategy, budget=10
    )
    assert result.queries == 10


def build_experiment(**settings):
    return create_experiment(
        AttackSettings(**{"victim": RedRegionClassifier(2), "budget": 24} | settings)
    )


def attack_interleaved(experiment, tasks, concurrency):
    return dict(attack_tasks(experiment, tasks, plan_batches(experiment, tasks, concurrency)))


def summarize(result):
    return result.status, result.queries, result.patches


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "TPA_N3_4%", "agent": "learned"},
        {"preset": "TPA_N3_4%", "agent": "guided"},
        {"preset": "MPA_RGB", "agent": "hastings"},
        {"preset": "MPA_RGB", "agent": create_sampling_strategy("torch")},
        {"preset": "MPA_RGB", "agent": "a2c,batch=4"},
        {"preset": "LaVAN_2%"},
    ],
    ids=lambda settings: str(settings.get("agent", "lavan"))[:10],
)
def test_interleaved_attacks_give_the_results_of_separate_ones(settings, textures):
    if settings["preset"].startswith("TPA"):
        settings = settings | {"dictionary": textures}
    experiment = build_experiment(**settings)
    tasks = [Task(create_dark_image(seed)) for seed in range(5)]
    results = attack_interleaved(experiment, tasks, concurrency=3)
    for position, task in enumerate(tasks):
        assert summarize(results[position]) == summarize(attack_task(experiment, task))


def test_interleaved_attacks_fill_each_batch_on_one_thread():
    batch_sizes = []
    threads = set()

    def classify(images):
        batch_sizes.append(len(images))
        threads.add(threading.get_ident())
        return RedRegionClassifier(50)(images)

    experiment = build_experiment(victim=classify, preset="MPA_RGB", agent="hastings", budget=10)
    attack_interleaved(experiment, [Task(create_dark_image(seed)) for seed in range(8)], 4)
    assert batch_sizes.count(4) == 2 * (1 + 10 + 1)  # Clean predictions, queries, verifications.
    assert threads == {threading.get_ident()}


def test_an_error_in_a_common_batch_fails_only_its_own_attack():
    def classify(images):
        is_patched = images.amax((1, 2, 3)) > 0.2
        has_black_pixels = images.amin((1, 2, 3)) == 0
        if (is_patched & has_black_pixels).any():
            raise InputError("cannot classify a patched black image")
        return RedRegionClassifier(50)(images)

    experiment = build_experiment(victim=classify, preset="MPA_Gray", agent="hastings", budget=6)
    tasks = [
        Task(create_dark_image(0) + 1),
        Task(create_dark_image(1) * 0),
        Task(create_dark_image(2) + 1),
    ]
    results = attack_interleaved(experiment, tasks, concurrency=3)
    assert isinstance(results[1], InputError)
    assert results[0].queries == results[2].queries == 6

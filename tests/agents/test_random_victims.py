"""Attacks on victims whose output varies between calls."""

import itertools

import numpy as np
import pytest
import torch
from rollouts import make_vector_env, run_random_step
from tiny import RedRegionClassifier, create_dark_image

from patch_env import Strategy, Victim, attack, train
from patch_env.oracle.oracle import CONFIRMATION_LEAD
from patch_env.scoring.randomness import MAJORITY_DRAW_COUNT

HIT = [20, 0, 47, 30, 255, 0, 0]


class NoisyClassifier:
    """Returns class 1 with probability `error_rate`, and otherwise the tiny classifier's class."""

    def __init__(self, confidence, error_rate=0.2):
        self.model = RedRegionClassifier(confidence)
        self.error_rate = error_rate
        self.image_count = 0

    def __call__(self, images):
        self.image_count += len(images)
        logits = self.model(images)
        is_error = torch.rand(len(images), 1) < self.error_rate
        return logits + is_error * torch.tensor([0, 100.0, 0])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "TPA_N3_4%", "agent": "learned", "feedback": "label"},
        {"preset": "TPA_N3_4%", "agent": "guided"},
        {"preset": "MPA_RGB", "agent": "a2c,batch=4"},
        {"preset": "LaVAN_2%"},
    ],
    ids=lambda settings: settings.get("agent", "lavan"),
)
def test_chance_errors_neither_end_an_attack_nor_count_as_success(settings, seed, textures):
    if settings["preset"].startswith("TPA"):
        settings = settings | {"dictionary": textures}
    result = attack(create_dark_image(seed), NoisyClassifier(50), budget=40, seed=seed, **settings)
    assert result.status == "failure"
    assert result.queries == 40
    assert result.first_success is None


@pytest.mark.parametrize("seed", range(3))
def test_a_real_success_is_confirmed_and_every_draw_is_counted(seed, textures):
    classifier = NoisyClassifier(1)
    victim = Victim(classifier)
    victim.probe(victim.prepare(create_dark_image()))
    classifier.image_count = 0
    settings = {"preset": "TPA_N3_10%", "agent": "random", "dictionary": textures, "budget": 500}
    result = attack(create_dark_image(), victim, seed=seed, **settings)
    assert result.success
    assert result.queries >= result.first_success + CONFIRMATION_LEAD
    # The clean prediction and the verification are free.
    assert classifier.image_count == result.queries + 2 * MAJORITY_DRAW_COUNT
    assert (
        RedRegionClassifier(1)(
            torch.tensor(np.array(result.image)).permute(2, 0, 1)[None] / 255
        ).argmax()
        == 1
    )


def test_the_seed_determines_an_attack_on_a_random_victim():
    victim = Victim(NoisyClassifier(3), size=48)
    settings = {"preset": "MPA_RGB", "agent": "random", "budget": 60}
    first, second = (attack(create_dark_image(), victim, **settings) for _ in range(2))
    assert first.history == second.history


def test_an_env_reports_only_confirmed_successes_within_its_budget():
    torch.manual_seed(0)
    envs = make_vector_env(8, victim=NoisyClassifier(50), patches=1, label=0, budget=1000)
    envs.reset(seed=0)
    steps = [run_random_step(envs) for _ in range(10)]
    assert not np.any([step.info["success"] for step in steps])
    assert 80 < envs.oracle.queries == envs.oracle.forward_passes


@pytest.mark.parametrize(
    ("budget", "expected"), [(2, [False, False]), (3, [True, False]), (5, [True, True])]
)
def test_at_the_end_of_the_budget_a_success_needs_one_successful_redraw(budget, expected):
    victim = NoisyClassifier(1, 1e-9)
    envs = make_vector_env(2, victim=victim, color="rgb", patches=1, budget=budget)
    envs.reset()
    *_, info = envs.step([HIT, HIT])
    assert envs.oracle.queries == budget
    assert info["success"].tolist() == expected


def test_an_attack_episode_reports_its_redraws_as_queries():
    torch.manual_seed(0)
    settings = {"episode": "attack", "patches": 1, "patch_area": 0.04, "max_queries": 1000}
    envs = make_vector_env(8, victim=NoisyClassifier(50), label=0, **settings)
    envs.reset(seed=0)
    steps = [run_random_step(envs) for _ in range(10)]
    assert 80 < envs.oracle.queries == steps[-1].info["queries"].sum()


@pytest.mark.parametrize("algorithm", ["learned", "a2c,n_steps=2"])
def test_training_counts_redraws(algorithm, textures, tmp_path):
    classifier = NoisyClassifier(1, 1e-9)
    tasks = [(create_dark_image(seed), 0) for seed in range(4)]
    settings = {"preset": "TPA_N2_25%", "dictionary": textures, "budget": 2, "envs": 4}
    victim = Victim(classifier, size=48)
    evaluations = train(tasks, tmp_path, 1000, victim=victim, algorithm=algorithm, **settings)
    # Uncounted, the five redraws of each success would exceed this.
    assert classifier.image_count < 2 * evaluations[-1]["queries"] < 2400


class SampleActions(Strategy):
    def run(self, search):
        envs = search.envs(4)
        envs.reset()
        while not search.over:
            envs.step(envs.action_space.sample())


@pytest.mark.parametrize("budget", [5, 10, 23])
def test_a_strategy_whose_step_exceeds_the_remaining_budget_ends_normally(budget, textures):
    settings = {"preset": "TPA_N1_4%", "dictionary": textures, "agent": SampleActions}
    result = attack(create_dark_image(), NoisyClassifier(50), budget=budget, **settings)
    assert (result.status, result.queries) == ("failure", budget)


def test_the_seed_determines_the_samples_of_a_searchs_action_space(textures):
    settings = {"preset": "TPA_N1_4%", "dictionary": textures, "agent": SampleActions, "budget": 8}
    first, second, other = (
        attack(create_dark_image(), RedRegionClassifier(50), seed=seed, **settings).patches
        for seed in (0, 0, 1)
    )
    assert first == second != other


def test_the_seed_determines_a_random_victims_clean_prediction():
    victim = Victim(lambda images: torch.randn(len(images), 50), size=48, output="logits")
    settings = {"preset": "MPA_RGB", "agent": "random", "budget": 2}
    assert len({attack(create_dark_image(), victim, **settings).label for _ in range(4)}) == 1


def test_a_larger_success_is_reported_if_the_smallest_fails_verification():
    large, small = [0, 0, 40, 40, 255, 0, 0], [0, 0, 20, 20, 255, 0, 0]
    small_draws = itertools.count()

    def classify(images):
        """The small patch succeeds only until it is confirmed."""
        torch.rand(1)
        areas = (images[:, 0] > 0.9).float().mean((1, 2)).tolist()
        is_lucky = [
            area > 0.1 and next(small_draws) <= CONFIRMATION_LEAD for area in areas if area < 0.5
        ]
        return torch.tensor([int(area > 0.5 or is_lucky.pop(0)) for area in areas])

    class Shrink(Strategy):
        def run(self, search):
            for action in (large, small):
                search.evaluate(np.tile(action, (1, len(search.sizes) // len(action))))

    victim = Victim(classify, size=48, classes=2)
    victim.probe(victim.prepare(create_dark_image()))
    small_draws = itertools.count()
    result = attack(create_dark_image(), victim, preset="MPA_RGB", agent=Shrink, budget=12)
    assert result.success
    assert result.area > 0.5
    assert result.first_success == 1


def test_randomness_that_the_probe_misses_does_not_end_a_failure_early():
    call_numbers = itertools.count()

    def classify(images):
        """Wrong in every ninth call, as a service behind a load balancer may be."""
        return torch.full((len(images),), int(next(call_numbers) % 9 == 8))

    settings = {"preset": "Pixel_4", "agent": "random", "budget": 40}
    result = attack(create_dark_image(), Victim(classify, classes=2), **settings)
    assert result.status == "failure"
    assert result.queries == 40

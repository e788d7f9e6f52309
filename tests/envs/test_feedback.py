"""What each `feedback` reveals, and attacks that have only labels."""

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rollouts import make_vector_env, run_random_step
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack
from patch_env.objective import (
    MIN_LOG_PROBABILITY,
    UNTARGETED,
    Goal,
    compute_log_odds,
    compute_responses,
)

CONFIGS = [{}, {"stop_at_success": True}, {"episode": "attack", "max_queries": 4}]
CLASS_NAMES = [f"class {index}" for index in range(10)]


def classify_ten(images):
    logits = RedRegionClassifier(1)(images)
    return torch.cat([logits, logits[:, 2:] + torch.linspace(1, 7, 7)], 1)


def run_rollout(kind, victim, **changes):
    """Return everything that an agent could observe in 12 random steps."""
    env_id, arguments = kind
    envs = make_vector_env(3, env_id, **arguments | changes | {"victim": victim})
    envs.action_space.seed(0)
    start = envs.reset(seed=0)
    steps = tuple(run_random_step(envs) for _ in range(12))
    return start, steps, np.array(envs.oracle.best.reward)


@pytest.mark.parametrize("config", CONFIGS)
def test_victims_that_agree_on_labels_give_the_same_episodes(kind, config):
    expected = run_rollout(kind, classify_ten, feedback="label", **config)
    cubed = run_rollout(kind, lambda images: classify_ten(images) ** 3, feedback="label", **config)
    assert data_equivalence(cubed, expected, exact=True)
    label_victim = Victim(lambda images: classify_ten(images).argmax(1), classes=10)
    assert data_equivalence(run_rollout(kind, label_victim, **config), expected, exact=True)
    assert not data_equivalence(run_rollout(kind, classify_ten, **config), expected)


@pytest.mark.parametrize("target", [None, 1, 2])
def test_victims_that_agree_on_the_top_five_give_the_same_episodes(kind, target):
    def shuffle_bottom_five(images):
        probabilities = classify_ten(images).softmax(1)
        bottom = probabilities.argsort(1)[:, :5]
        return probabilities.scatter(1, bottom, probabilities.gather(1, bottom).flip(1)).log()

    arguments = {"target": target, "episode": "attack"}
    expected = run_rollout(kind, classify_ten, feedback="top5", **arguments)
    reordered = run_rollout(kind, shuffle_bottom_five, feedback="top5", **arguments)
    assert data_equivalence(reordered, expected)
    top5_victim = Victim(
        lambda images: classify_ten(images).softmax(1).topk(5), classes=CLASS_NAMES
    )
    assert data_equivalence(run_rollout(kind, top5_victim, **arguments), expected)


def test_the_scores_of_each_feedback():
    logits = torch.tensor([0.4, 0.25, 0.15, 0.1, 0.05, 0.03, 0.02]).expand(4, -1).log() + 3
    goals = [Goal(0, UNTARGETED), Goal(6, UNTARGETED), Goal(0, 4), Goal(0, 5)]
    top5 = compute_responses(logits, goals, "top5")
    assert top5.log_score == pytest.approx(
        [np.log(0.6), 0, np.log(0.05), MIN_LOG_PROBABILITY], abs=1e-6
    )
    expected_margin = np.log(
        [0.25 / 0.4, 0.4, 0.05 / 0.4, 1 / 0.4]
    ) + MIN_LOG_PROBABILITY * np.array([0, -1, 0, 1])
    assert top5.margin == pytest.approx(expected_margin)
    label = compute_responses(logits, goals, "label")
    assert label.log_score.tolist() == [
        MIN_LOG_PROBABILITY,
        0,
        MIN_LOG_PROBABILITY,
        MIN_LOG_PROBABILITY,
    ]
    assert label.margin.tolist() == [-1, 1, -1, -1]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.floats(-8, 8, width=32), min_size=4, max_size=4), st.sampled_from([UNTARGETED, 2])
)
def test_the_log_score_and_its_differentiable_form_equal_the_definition(values, target):
    logits = torch.tensor([values])
    probabilities = logits[0].double().softmax(0)
    expected = (
        (1 - probabilities[0] if target == UNTARGETED else probabilities[target]).log().item()
    )
    goals = [Goal(0, target)]
    assert compute_responses(logits, goals).log_score.item() == pytest.approx(expected, abs=1e-5)
    differentiable = torch.nn.functional.logsigmoid(compute_log_odds(logits, goals))
    assert differentiable.item() == pytest.approx(expected, abs=1e-5)


def pack_pairs(classes, scores):
    return [list(zip(*row, strict=True)) for row in zip(classes, scores, strict=True)]


LABEL_FORMATS = {
    "array": lambda classes, scores: classes[:, 0].numpy(),
    "names": lambda classes, scores: [CLASS_NAMES[row[0]] for row in classes],
}
TOP_K_FORMATS = {
    "topk": lambda classes, scores: (scores, classes),
    "classes first": lambda classes, scores: (classes.numpy(), scores.numpy()),
    "pairs": pack_pairs,
    "dicts": lambda classes, scores: [
        {CLASS_NAMES[index]: float(score) for index, score in row}
        for row in pack_pairs(classes, scores)
    ],
    "pipeline": lambda classes, scores: [
        [{"label": CLASS_NAMES[index], "score": float(score)} for index, score in row]
        for row in pack_pairs(classes, scores)
    ],
}


@pytest.mark.parametrize(("name", "convert"), (LABEL_FORMATS | TOP_K_FORMATS).items())
def test_a_victim_may_return_labels_or_its_top_classes(name, convert):
    def classify(images):
        scores, classes = classify_ten(images).softmax(1).topk(3)
        return convert(classes, scores)

    images = torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0)) / 5
    victim = Victim(classify, classes=CLASS_NAMES, size=SIDE)
    expected = classify_ten(images).softmax(1)
    probabilities = victim.logits(images).softmax(1)
    assert probabilities.argmax(1).equal(expected.argmax(1))
    assert victim.feedback == ("label" if name in LABEL_FORMATS else "top5")
    if name in TOP_K_FORMATS:
        torch.testing.assert_close(probabilities.topk(3), expected.topk(3))
    with pytest.raises(InputError, match="classes"):
        Victim(classify, size=SIDE).logits(images)


@pytest.mark.parametrize("agent", ["guided", "random", "learned"])
def test_patches_accumulate_on_a_flat_score(textures, agent):
    def detect_three_patches(images):
        return ((images > 0.05).any(1).sum((1, 2)) > 2 * 81).long()

    arguments = {"agent": agent, "dictionary": textures, "preset": "TPA_N6_4%", "budget": 60}
    assert attack(create_dark_image(), Victim(detect_three_patches, classes=3), **arguments).success


def test_with_labels_the_default_agent_continues_to_a_smaller_area(textures):
    model = CountingClassifier(2.5)
    arguments = {"dictionary": textures, "feedback": "label", "preset": "TPA_N10_4%"}
    result = attack(create_dark_image(), model, 1, budget=300, **arguments)
    uncounted_images = model.image_count - result.queries
    first = attack(create_dark_image(), model, 1, budget=result.first_success, **arguments)
    assert first.success
    assert result.area < first.area
    assert result.queries > first.queries + 4
    assert uncounted_images <= 4  # The probe, the clean prediction and the verification.
    assert model.image_count == result.queries + first.queries + 2 * uncounted_images


def test_devopatch_shrinks_one_rectangle_of_another_image(tmp_path):
    for name, color in (("1/a", "black"), ("1/b", "red"), ("2/c", "blue")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (SIDE, SIDE), color).save(tmp_path / f"{name}.png")
    model = CountingClassifier()
    agent = f"devopatch,images={tmp_path}"
    result = attack(create_dark_image(), model, 1, budget=600, agent=agent, feedback="label")
    (patch,) = result.patches
    top, left, height, width = patch["box"]
    expected = create_dark_image()
    expected[top : top + height, left : left + width] = (255, 0, 0)
    assert np.array_equal(result.image, expected)
    assert patch["fill"] == "1/b.png"
    assert result.success
    assert result.area < 0.1
    assert result.queries == 600
    assert 600 < model.image_count <= 604


def test_targeted_devopatch_requires_images():
    with pytest.raises(InputError, match="needs images of its target"):
        attack(create_dark_image(), RedRegionClassifier(), 1, agent="devopatch")


@pytest.mark.parametrize(("preset", "feedback"), [("MPA_RGB", "labels"), ("LaVAN_2%", "label")])
def test_a_feedback_that_does_not_apply_is_rejected(preset, feedback):
    with pytest.raises(InputError, match=r"feedback must be .*'scores'"):
        attack(create_dark_image(), RedRegionClassifier(), preset=preset, feedback=feedback)

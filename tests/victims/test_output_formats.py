"""Scores, labels and top-k outputs, read as logits."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from patch_env import InputError, Victim, attack

PIXELS = torch.full((3, 16, 16), 128, dtype=torch.uint8)
LOGITS = 3 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
NAMES = ["cat", "dog", "fox", "owl"]


def create_victim(output_for_one_image, **arguments):
    return Victim(lambda images: [output_for_one_image] * len(images), **arguments)


def truncate_to_top_five(probabilities):
    return probabilities * (probabilities >= probabilities.topk(5).values[:, -1:])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1).numpy(),
        lambda logits: logits.tolist(),
        lambda logits: (logits, None),
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
    ],
)
def test_full_outputs_give_the_same_probabilities(wrap):
    logits = Victim(lambda images: wrap(LOGITS)).predict(PIXELS)
    torch.testing.assert_close(logits.log_softmax(0), LOGITS[0].log_softmax(0))


@pytest.mark.parametrize(
    "degrade",
    [
        lambda probabilities: probabilities.round(decimals=4),
        lambda probabilities: probabilities.round(decimals=2),
        lambda probabilities: truncate_to_top_five(probabilities),
        lambda probabilities: truncate_to_top_five(probabilities).log(),
        lambda probabilities: 100 * probabilities,
        lambda probabilities: probabilities.half(),
    ],
)
def test_rounded_scaled_or_truncated_probabilities_keep_the_margin(degrade):
    logits = Victim(lambda images: degrade(LOGITS.softmax(1))).predict(PIXELS)
    top_two = LOGITS[0].topk(2)
    margin = logits[top_two.indices].diff().item()
    assert margin == pytest.approx(top_two.values.diff().item(), abs=0.15)


def test_sigmoid_scores_require_the_output_argument():
    with pytest.raises(InputError, match=r"output=.*'sigmoid'"):
        Victim(lambda images: LOGITS.sigmoid()).predict(PIXELS)
    logits = Victim(lambda images: LOGITS.sigmoid(), output="sigmoid").predict(PIXELS)
    torch.testing.assert_close(logits, LOGITS[0], atol=0.01, rtol=0)


def test_unbounded_scores_in_the_unit_range_are_logits():
    logits = Victim(lambda images: images.mean((2, 3))).predict(PIXELS)
    assert logits.tolist() == pytest.approx([128 / 255] * 3)


@pytest.mark.parametrize("is_top_k", [False, True])
def test_scores_that_stop_being_probabilities_raise(is_top_k):
    def classify(images):
        scores = torch.tensor([[0.25, 0.75]]) * (1 if images.mean() > 0.1 else -9)
        return scores.topk(2) if is_top_k else scores

    victim = Victim(classify, classes=2)
    victim.predict(PIXELS)
    with pytest.raises(InputError, match="first scores were like probabilities"):
        victim.predict(PIXELS // 99)


@pytest.mark.parametrize("kind", ["probabilities", "sigmoid"])
def test_scores_that_contradict_the_output_argument_raise(kind):
    with pytest.raises(InputError, match=f"output is '{kind}'"):
        Victim(lambda images: LOGITS, output=kind).predict(PIXELS)


def test_negative_infinity_ranks_below_very_low_logits():
    logits = create_victim([-math.inf, -300.0, -200.0]).predict(PIXELS)
    assert logits.argsort().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "output",
    [
        {"fox": 0.7, "cat": 0.2},
        [("fox", 0.7), (0, 0.2)],
        [{"label": "fox", "score": 0.7}, {"label": "cat", "score": 0.2}],
        [
            {"label": "fox", "id": 2, "Conf": 0.7},
            {"label": "cat", "id": 0, "Conf": 0.2},
        ],
    ],
)
def test_unlisted_classes_divide_the_remaining_probability(output):
    logits = create_victim(output, classes=NAMES).predict(PIXELS)
    assert logits.softmax(0).tolist() == pytest.approx([0.2, 0.05, 0.7, 0.05])


@pytest.mark.parametrize(
    "output",
    [
        [{"label": "fox", "certainty": 0.7}, {"label": "cat", "certainty": 0.2}],
        [{"label": "fox"}, {"label": "cat"}],
        [{"name": "fox", "score": 0.7}],
    ],
)
def test_top_k_records_with_unknown_keys_raise(output):
    with pytest.raises(InputError, match="must have 'label' and one of 'score'"):
        create_victim(output, classes=NAMES).predict(PIXELS)


@pytest.mark.parametrize(
    ("kind", "scores", "expected_margin"),
    [
        ("logits", (0.6, 0.2), 0.4),
        ("sigmoid", (0.6, 0.2), math.log(6)),
        ("probabilities", (60, 20), math.log(3)),
    ],
)
def test_top_k_scores_follow_the_output_argument(kind, scores, expected_margin):
    output = dict(zip(("fox", "cat"), scores, strict=True))
    logits = create_victim(output, classes=NAMES, output=kind).predict(PIXELS)
    assert logits[2] - logits[0] == pytest.approx(expected_margin)


@pytest.mark.parametrize("scores", [(0.9, 0.8), (60, 20)])
def test_top_k_scores_with_two_readings_require_the_output_argument(scores):
    output = dict(zip(("fox", "cat"), scores, strict=True))
    with pytest.raises(InputError, match="output='logits'"):
        create_victim(output, classes=NAMES).predict(PIXELS)


def test_positive_top_k_logits_of_a_network_are_logits():
    victim = Victim(lambda images: (LOGITS * images.mean()).topk(5), classes=1000)
    expected = (LOGITS[0] * 128 / 255).topk(5)
    torch.testing.assert_close(victim.predict(PIXELS).topk(5), expected)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.floats(0.001, 0.3), min_size=1, max_size=3))
def test_unlisted_classes_rank_below_listed_ones(probabilities):
    logits = create_victim(dict(enumerate(probabilities)), classes=4).predict(PIXELS)
    assert logits[len(probabilities) :].max() < logits[: len(probabilities)].min()


def test_classes_with_one_name_divide_its_probability():
    output = [("dog", 0.6), ("crane", 0.2), ("crane", 0.1)]
    victim = create_victim(output, classes=["cat", "crane", "dog", "crane"])
    assert victim.predict(PIXELS).exp()[1:].tolist() == pytest.approx([0.15, 0.6, 0.15])


def test_prediction_with_the_name_of_two_classes_raises():
    victim = create_victim({"crane": 0.8, "dog": 0.1}, classes=["crane", "dog", "crane"])
    with pytest.raises(InputError, match="classes 0 and 2"):
        victim.predict(PIXELS)


@pytest.mark.parametrize(
    ("first_output", "later_output", "kind"),
    [
        ([0.1, 0.9], [0.0, 0.0], None),
        ([0.1, 0.9], [0.0, 0.0], "probabilities"),
        ([0.1, 0.9], [0.0, 0.0], "sigmoid"),
        ([10.0, 90.0], [0.0, 0.0], None),
        ([-2.3, -0.1], [-math.inf, -math.inf], None),
        ({0: 0.1, 1: 0.9}, {0: 0.0, 1: 0.0}, None),
        ({1: 0.9}, {0: 0.0}, "sigmoid"),
        ({1: -0.1}, {0: -math.inf}, None),
        ({1: 0.9}, {}, None),
    ],
)
def test_zero_probability_for_every_class_is_never_a_success(first_output, later_output, kind):
    def classify(images):
        is_clean = (images == 128 / 255).flatten(1).all(1)
        return [first_output if flag else later_output for flag in is_clean]

    victim = Victim(classify, classes=2, output=kind)
    with pytest.raises(InputError, match=r"has no prediction|must return a label or top-k"):
        attack(PIXELS, victim, preset="MPA_RGB", agent="random", budget=20)


def test_label_may_be_an_index_a_name_or_a_record():
    outputs = itertools.cycle([2, "fox", {"label": "fox"}])
    victim = Victim(lambda images: [next(outputs) for _ in images], classes=NAMES)
    assert [victim.predict(PIXELS).softmax(0)[2] for _ in range(3)] == [1, 1, 1]

"""A victim is described by one probe, and nothing else changes it."""

import dataclasses
import functools
import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack
from patch_env.patches import Canvas, Patches
from patch_env.scoring.selection import create_scorer
from patch_env.victims.lookup import as_victim

PIXELS = torch.from_numpy(create_dark_image()).permute(2, 0, 1).contiguous()
MODEL = RedRegionClassifier()
GLOBAL_GENERATOR = np.random.default_rng(0)


def test_no_property_runs_the_model():
    model = CountingClassifier()
    victim = as_victim(Victim(model), defence="lgs")
    for name, member in vars(Victim).items():
        if isinstance(member, property) and name not in ("classes", "feedback"):
            getattr(victim, name)
    with pytest.raises(InputError, match=r"call its probe\(\) first"):
        _ = victim.classes
    with pytest.raises(InputError, match=r"call its probe\(\) first"):
        _ = victim.feedback
    assert model.call_count == 0


def test_only_the_first_probe_runs_the_model():
    model = CountingClassifier()
    victim = Victim(model)
    description = victim.probe(PIXELS)
    assert description.classes.count == 3
    assert description.feedback == "scores"
    call_count = model.call_count
    assert victim.probe(PIXELS) == description
    assert as_victim(victim, defence="patchcleanser").probe(PIXELS).feedback == "label"
    assert model.call_count == call_count


def test_a_module_with_a_size_knows_its_classes_at_once():
    model = CountingClassifier()
    victim = Victim(model, size=SIDE)
    call_count = model.call_count
    assert victim.classes.count == 3
    assert model.call_count == call_count


def test_a_victim_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Victim(MODEL).batch_limit = 1


def test_an_out_of_memory_error_limits_later_batches_and_not_the_victim():
    batch_sizes = []

    def score_up_to_three(images):
        batch_sizes.append(len(images))
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return MODEL(images)

    victim = Victim(score_up_to_three)
    candidates = ([Canvas(PIXELS)] * 8, Patches.create_empty()[[0] * 8])
    create_scorer(victim).score(*candidates)
    batch_sizes.clear()
    create_scorer(victim).score(*candidates)
    assert batch_sizes == [2, 2, 2, 2]
    assert victim.batch_limit is None


def test_a_thousand_small_images_are_scored_in_one_call():
    batch_sizes = []
    victim = Victim(lambda images: batch_sizes.append(len(images)) or images.sum((2, 3)))
    canvas = Canvas(PIXELS[:, :16, :16].contiguous())
    victim.probe(canvas.pixels)
    batch_sizes.clear()
    create_scorer(victim).score([canvas] * 1024, Patches.create_empty()[[0] * 1024])
    assert batch_sizes == [1024]


def test_the_backends_do_not_keep_a_model_alive(backend):
    model = RedRegionClassifier(50)
    attack(create_dark_image(), Victim(model, backend=backend), preset="MPA_RGB", budget=8)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_defences_are_listed_and_removed_without_parsing_the_name():
    victim = as_victim(Victim(MODEL, name="a+b"), defence="patchcleanser,area=3+lgs")
    assert victim.name == "patchcleanser,area=3+lgs+a+b"
    assert victim.defence_names == ["patchcleanser,area=3", "lgs"]
    assert victim.certified_area == 3
    assert victim.inner.name == "lgs+a+b"
    assert victim.inner.certified_area is None
    assert victim.undefended.name == "a+b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "tensorrt"}, "backend must be one of"),
        ({"backend": "eager", "incremental": True}, "either backend='eager' or incremental=True"),
    ],
)
def test_an_invalid_backend_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        Victim(MODEL, **arguments)


def predict_labels(images, noise=0.0):
    """The noise is too small to change a label, so only the generator's use can show it."""
    return MODEL(images + 1e-6 * noise).argmax(1)


def create_closure_over_generator():
    generator = random.Random(0)
    return lambda images: predict_labels(images, generator.random())


class NoisyService:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def predict(self, images):
        return predict_labels(images, torch.rand((), generator=self.generator))


def predict_with_generator(generator, images):
    return predict_labels(images, generator.random())


@pytest.mark.parametrize(
    "function",
    [
        lambda images: predict_labels(images, torch.rand(())),
        lambda images: predict_labels(images, np.random.rand()),
        lambda images: predict_labels(images, random.random()),
        lambda images: predict_labels(images, random.randint(0, 1)),
        lambda images: predict_labels(images, GLOBAL_GENERATOR.random()),
        lambda images: predict_labels(images, np.random.default_rng().random()),
        create_closure_over_generator(),
        NoisyService().predict,
        functools.partial(predict_with_generator, np.random.default_rng(0)),
    ],
)
def test_a_label_only_function_that_draws_random_numbers_is_random(function):
    assert Victim(function, classes=3).probe(PIXELS).is_random


def test_a_service_whose_scores_vary_is_random():
    offsets = iter(range(9))
    victim = Victim(lambda images: MODEL(images) + next(offsets) * torch.eye(3)[0])
    assert victim.probe(PIXELS).is_random


@pytest.mark.parametrize(
    "function",
    [
        MODEL,
        predict_labels,
        lambda images: MODEL(images) if GLOBAL_GENERATOR else None,
        lambda images: MODEL(images) + np.random.default_rng(0).random(),
        torch.nn.Sequential(torch.nn.Dropout(), MODEL),
    ],
)
def test_a_deterministic_model_is_not_random(function):
    assert not Victim(function, classes=3).probe(PIXELS).is_random


@pytest.mark.parametrize(
    ("draw", "call_numbers"), [(random.random, range(99)), (np.random.rand, [2])]
)
def test_another_threads_draws_do_not_make_a_victim_random(draw, call_numbers):
    batch_sizes = []

    def predict_while_a_thread_draws(images):
        batch_sizes.append(len(images))
        if len(batch_sizes) in call_numbers:
            thread = threading.Thread(target=draw)
            thread.start()
            thread.join()
        return MODEL(images)

    assert not Victim(predict_while_a_thread_draws).probe(PIXELS).is_random


def test_a_random_filter_makes_only_the_defended_victim_random():
    victim = as_victim(Victim(predict_labels, classes=3), defence=torch.rand_like)
    assert victim.probe(PIXELS).is_random
    assert not victim.undefended.probe(PIXELS).is_random


FILTER_STATE = {"generator": np.random.default_rng(0)}


@pytest.mark.parametrize(
    "defence",
    [
        lambda images: images * (np.random.default_rng().random() > 1e-9),
        lambda images: images * (FILTER_STATE["generator"].random() > 1e-9),
    ],
)
def test_a_filter_that_seldom_changes_the_image_is_random(defence):
    assert as_victim(Victim(predict_labels, classes=3), defence=defence).probe(PIXELS).is_random

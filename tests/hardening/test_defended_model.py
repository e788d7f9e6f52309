"""`DefendedModel`, against the reference table of mask pairs."""

import pickle

import pytest
import torch
from device.fixtures import accelerator as accelerator
from mask_pairs import (
    DEFENCE,
    MEAN,
    BrightestChannel,
    compute_pair_labels,
    create_defended_victim,
    create_image,
    predict_from_table,
)
from torch import nn

from patch_env import DefendedModel, InputError, Victim

IMAGE_ARGUMENTS = [(seed, seed % 5) for seed in range(30)]
PIXELS = torch.stack([create_image(*arguments) for arguments in IMAGE_ARGUMENTS])


def list_tables():
    return [compute_pair_labels(*arguments) for arguments in IMAGE_ARGUMENTS]


def record_batch_sizes(model):
    batch_sizes = []
    model.network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


def test_a_batch_gets_the_papers_labels_and_certificates():
    model = DefendedModel(create_defended_victim(), batch_size=100)
    tables = list_tables()
    assert model(PIXELS / 255).tolist() == [predict_from_table(table) for table in tables]
    assert model.certify(PIXELS, 0).tolist() == [(table == 0).all() for table in tables]


def test_without_labels_the_prediction_is_certified():
    green_image = create_image()[[1, 0, 2]]
    uncertified_row = next(row for row, table in enumerate(list_tables()) if table.any())
    images = torch.stack([PIXELS[0], green_image, PIXELS[uncertified_row]])
    model = DefendedModel(create_defended_victim(), batch_size=100)
    assert model.certify(images).tolist() == [True, True, False]
    assert model.certify(images, torch.tensor([1, 1, 1])).tolist() == [False, True, False]


def test_filters_apply_as_in_the_defence_argument():
    def swap_red_and_blue(images):
        return images.flip(1)

    victim = create_defended_victim(defence=[DEFENCE, swap_red_and_blue])
    labels = DefendedModel(victim)(PIXELS[:3])
    assert labels.tolist() == victim.logits(PIXELS[:3] / 255).argmax(1).tolist()
    assert labels[0] == 2


def test_certifying_an_image_stops_at_its_first_wrong_pair():
    model = DefendedModel(create_defended_victim(), batch_size=100)
    batch_sizes = record_batch_sizes(model)
    assert model.certify(PIXELS[[0, 0]], [0, 1]).tolist() == [True, False]
    assert sum(batch_sizes) == 666 + 4


def test_batches_mix_images_up_to_batch_size():
    model = DefendedModel(create_defended_victim(), batch_size=50)
    batch_sizes = record_batch_sizes(model)
    model(PIXELS[[0, 0, 0]])
    assert batch_sizes == [50, 50, 8]


def test_it_runs_a_copy_in_eval_mode():
    module = nn.Sequential(nn.Dropout(1), BrightestChannel())
    model = DefendedModel(Victim(module, mean=MEAN, std=0.5, output="logits"), area=4)
    model = pickle.loads(pickle.dumps(model.double().train()))
    assert model(create_image()[None, [1, 0, 2]]).tolist() == [1]
    assert module[1].identity.weight.dtype == torch.float32
    assert module.training


def test_a_random_victim_is_never_certified():
    def add_imperceptible_noise(images):
        return images + 1e-6 * torch.rand_like(images)

    victim = create_defended_victim(defence=[DEFENCE, add_imperceptible_noise])
    assert not DefendedModel(victim).certify(PIXELS[:1], 0)


def test_an_empty_batch_gets_no_labels():
    assert DefendedModel(create_defended_victim())(PIXELS[:0]).shape == (0,)


def test_invalid_arguments_raise():
    victim = create_defended_victim()
    with pytest.raises(InputError, match="area=2 differs"):
        DefendedModel(victim, area=2)
    with pytest.raises(InputError, match=r"must be in \[0, 1\]"):
        DefendedModel(victim)((PIXELS / 255 - 0.5) / 0.25)
    with pytest.raises(InputError, match="labels"):
        DefendedModel(victim).certify(PIXELS, 3)


def test_it_moves_to_an_accelerator(accelerator):
    model = DefendedModel(create_defended_victim())
    images = PIXELS[[0, 4]] / 255
    expected_labels = model(images)
    labels = model.to(accelerator)(images.to(accelerator))
    assert labels.device == accelerator
    assert labels.tolist() == expected_labels.tolist()
    assert model.certify(images[:1].to(accelerator)).tolist() == [True]

"""A model gets its input with the normalisation, channels and channel order that it declares."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from patch_env import InputError, Victim

IMAGE = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
UNIT_IMAGE = torch.tensor(IMAGE).permute(2, 0, 1)[None] / 255


def predict(victim):
    return victim.predict(victim.prepare(IMAGE))


def flatten(images):
    return images.reshape(len(images), -1)


@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        (127.5, 127.5, 2 * UNIT_IMAGE - 1),
        (0.5, 0.5, 2 * UNIT_IMAGE - 1),
        ((100, 100, 100), None, 255 * UNIT_IMAGE - 100),
    ],
)
def test_mean_and_std_on_either_scale(mean, std, expected, numpy):
    victim = Victim(flatten, mean=mean, std=std, numpy=numpy)
    assert torch.allclose(predict(victim), expected.flatten(), atol=1e-4)


@pytest.mark.parametrize(("mean", "std"), [(127.5, 0.2), (0.5, 127.5), (0.5, 0)])
def test_mixed_scales_raise(mean, std):
    with pytest.raises(InputError, match="std must"):
        Victim(nn.Flatten(), mean=mean, std=std)


@pytest.mark.parametrize("numpy", [False, True])
def test_bgr_is_applied_before_the_mean(numpy):
    mean = torch.tensor([0.1, 0.2, 0.9])
    victim = Victim(flatten, mean=mean, channel_order="bgr", numpy=numpy, output="logits")
    expected = UNIT_IMAGE.flip(1) - mean[:, None, None]
    assert torch.allclose(predict(victim), expected.flatten())


def test_the_channel_order_identifies_a_victim():
    assert Victim(flatten, channel_order="bgr").describe() != Victim(flatten).describe()
    assert Victim(flatten, channel_order="rgb").describe() == Victim(flatten).describe()


@pytest.fixture
def gray_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 16), nn.Flatten())
    model[0].bias.data -= 2
    return model


def test_a_one_channel_model_gets_gray_images(gray_model):
    gray_image = torch.tensor(np.array(Image.fromarray(IMAGE).convert("L")))[None, None] / 255
    for victim in (Victim(gray_model), Victim(lambda images: gray_model(images), channels=1)):
        assert torch.allclose(predict(victim), gray_model(gray_image)[0], atol=0.01)


def test_a_one_channel_function_must_declare_it(gray_model):
    with pytest.raises(RuntimeError, match="channels=1"):
        predict(Victim(lambda images: gray_model(images)))


def test_a_function_that_overwrites_its_input_does_not_change_the_callers_images():
    images = UNIT_IMAGE.clone()
    Victim(lambda batch: flatten(batch.sub_(2))).logits(images)
    assert images.equal(UNIT_IMAGE)

"""Which device a model and a user's filter get their images on, when an accelerator is present."""

import gymnasium as gym
import pytest
import torch
from device.fixtures import accelerator as accelerator
from tiny import CountingClassifier, RedRegionClassifier, create_dark_image
from torch import nn

from patch_env import Victim, attack
from patch_env.victims import zoo
from patch_env.victims.loaded_model import LoadedModel
from patch_env.victims.lookup import as_victim

SETTINGS = {"preset": "MPA_RGB", "agent": "random", "budget": 4}


class DeviceRecorder(nn.Module):
    """The identity. It has no weights, and records the device type of each input."""

    def __init__(self):
        super().__init__()
        self.device_types = set()

    def forward(self, images):
        self.device_types.add(images.device.type)
        return images


def test_a_function_gets_cpu_tensors(accelerator):
    model = RedRegionClassifier()
    assert attack(create_dark_image(), lambda images: model(images), **SETTINGS).queries


def test_a_function_gets_tensors_on_the_requested_device(accelerator):
    model = RedRegionClassifier().to(accelerator)
    victim = Victim(lambda images: model(images), device=accelerator)
    assert attack(create_dark_image(), victim, **SETTINGS).queries


@pytest.mark.parametrize("is_on_accelerator", [False, True])
def test_a_module_is_scored_where_it_is_and_not_copied(accelerator, is_on_accelerator):
    model = CountingClassifier().to(accelerator if is_on_accelerator else "cpu")
    victim = Victim(model)
    env = gym.make(
        "patch_env:MonochromePatch-v0", victim=victim, image=create_dark_image(), step="all"
    )
    env.reset(seed=0)
    call_count = model.call_count
    env.step(env.action_space.sample())
    assert victim.device == model.identity.device
    assert model.call_count == call_count + 1


def test_a_module_that_moves_later_is_not_copied(accelerator):
    model = CountingClassifier()
    victim = Victim(model)
    pixels = victim.prepare(create_dark_image())
    expected = victim.predict(pixels)
    call_count = model.to(accelerator).call_count
    assert torch.allclose(victim.predict(pixels), expected, atol=1e-4)
    assert model.call_count == call_count + 1
    assert victim.create_snapshot().device.type == accelerator.type


def test_a_requested_device_gets_a_copy_of_the_module(accelerator):
    model = RedRegionClassifier()
    victim = Victim(model, device=accelerator)
    assert victim.logits(torch.zeros(1, 3, 48, 48)).device.type == accelerator.type
    assert model.identity.is_cpu


def test_a_named_model_takes_the_accelerator(accelerator, monkeypatch):
    monkeypatch.setattr(zoo, "load_model", lambda *arguments: LoadedModel(RedRegionClassifier()))
    assert Victim("name").device.type == accelerator.type


@pytest.mark.parametrize("is_device_requested", [False, True])
def test_a_users_filter_gets_cpu_tensors_unless_a_device_is_requested(
    accelerator, is_device_requested
):
    recorder = DeviceRecorder()
    device = accelerator if is_device_requested else None
    attack(
        create_dark_image(),
        RedRegionClassifier().to(accelerator),
        defence=recorder,
        device=device,
        **SETTINGS,
    )
    assert recorder.device_types == {accelerator.type if is_device_requested else "cpu"}


def test_a_filter_with_weights_is_run_where_it_is(accelerator):
    recorder = DeviceRecorder()
    image_filter = nn.Sequential(recorder, nn.Conv2d(3, 3, 1), nn.Sigmoid()).to(accelerator)
    victim = as_victim(RedRegionClassifier(), defence=image_filter)
    victim.predict(victim.prepare(create_dark_image()))
    assert recorder.device_types == {accelerator.type}

"""`attack_batch` with its images on an accelerator."""

import pytest
import torch
from device.fixtures import accelerator as accelerator
from device.recorder import DeviceRecorder
from tiny import SIDE, RedRegionClassifier

from patch_env import Victim, attack_batch


@pytest.mark.parametrize(("preset", "is_function"), [("TPA_N8_2%", True), ("LaVAN_4%", False)])
def test_results_are_on_the_device_of_the_images(accelerator, preset, is_function):
    generator = torch.Generator().manual_seed(0)
    images = 0.04 * torch.rand(3, 3, SIDE, SIDE, generator=generator)
    expected = attack_batch(images, RedRegionClassifier(1), preset=preset, budget=4)
    model = RedRegionClassifier(1).to(accelerator)
    images = images.to(accelerator)
    labels = torch.zeros(3, dtype=torch.int64).to(accelerator)
    victim = model.forward if is_function else model
    batch = attack_batch(images, victim, labels, preset=preset, budget=4)
    for name in ("images", "success", "already_wrong", "queries", "area"):
        assert getattr(batch, name).device == images.device
    assert batch.success.tolist() == expected.success.tolist()


def classify_as_zero(images):
    """Return 1,000 logits that depend on the image. Class 0 always has the largest."""
    return (images.flatten(1)[:, :1000] + 1).cumsum(1) / -99


def record_attacks(device, image_count, budget, **settings):
    images = torch.full((image_count, 3, SIDE, SIDE), 9, dtype=torch.uint8)
    victim = Victim(classify_as_zero, output="logits", device=device)
    victim.probe(images[0])
    with DeviceRecorder() as recorder:
        batch = attack_batch(images, victim, budget=budget, **settings)
    assert batch.queries.tolist() == [budget] * image_count
    return recorder


@pytest.mark.parametrize("settings", [{}, {"feedback": "top5", "agent": "random"}])
def test_a_batch_of_queries_makes_fixed_calls_and_waits_once(accelerator, settings):
    settings = settings | {"preset": "TPA_N1_4%"}

    def measure_one_step(image_count):
        shorter = record_attacks(accelerator, image_count, 1, **settings)
        longer = record_attacks(accelerator, image_count, 2, **settings)
        return longer.call_count - shorter.call_count, shorter.downloads, longer.downloads

    few_call_count, _, _ = measure_one_step(2)
    call_count, shorter_downloads, longer_downloads = measure_one_step(10)
    assert call_count < few_call_count + 8  # Under one for each further image.
    assert len(shorter_downloads) == 3  # Clean predictions, queries and final checks.
    assert len(longer_downloads) == 4
    assert max(longer_downloads) <= 10 * 14

"""The device rules that the simulator must enforce. A real GPU passes the same tests."""

import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from device.fixtures import accelerator as accelerator
from torch import nn


@pytest.mark.parametrize(
    "combine",
    [
        pytest.param(torch.add, id="add"),
        pytest.param(torch.matmul, id="matmul"),
        pytest.param(lambda first, second: torch.cat([first, second]), id="cat"),
        pytest.param(lambda first, second: second[first.long()], id="index"),
        pytest.param(lambda first, second: first.gather(0, second.long()), id="gather"),
        pytest.param(
            lambda first, second: torch.conv2d(first[None], second[None, None]), id="conv2d"
        ),
    ],
)
def test_mixing_devices_raises(accelerator, combine):
    with pytest.raises(RuntimeError, match=r"device|same"):
        combine(torch.ones(2, 2, device=accelerator), torch.ones(2, 2))


def test_cpu_scalars_and_indices_are_accepted(accelerator):
    values = torch.arange(4.0, device=accelerator) * torch.tensor(2.0)
    values[np.array([0, 1])] = 7
    assert values[torch.tensor([3, 1])].tolist() == [6, 7]
    assert values[[2]].device == accelerator


def test_conversion_to_numpy_raises(accelerator):
    with pytest.raises(TypeError, match=r"Tensor\.cpu\(\)"):
        np.asarray(torch.ones(2, device=accelerator))


def test_a_transfer_copies_and_a_view_aliases_memory(accelerator):
    host_values = torch.zeros(4)
    values = host_values.to(accelerator)
    view = values.view(2, 2)[1]
    values.add_(1)
    del values
    gc.collect()
    assert view.tolist() == [1, 1]
    assert host_values.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("sample", [torch.rand, torch.randn, torch.randperm])
def test_a_generator_must_be_on_the_output_device(accelerator, sample):
    with pytest.raises(RuntimeError, match="device type for generator"):
        sample(3, generator=torch.Generator(), device=accelerator)
    with pytest.raises(RuntimeError, match="device type for generator"):
        sample(3, generator=torch.Generator(accelerator))


def test_a_generator_state_restores_only_on_its_device(accelerator):
    generator = torch.Generator(accelerator).manual_seed(0)
    first = torch.rand(3, generator=generator, device=accelerator)
    restored = torch.Generator(accelerator).set_state(generator.get_state())
    second = torch.rand(3, generator=generator, device=accelerator)
    assert not second.equal(first)
    assert second.equal(torch.rand(3, generator=restored, device=accelerator))
    with pytest.raises(RuntimeError):
        torch.Generator().set_state(generator.get_state())


def test_the_default_generator_is_seeded_and_separate_from_the_cpus(accelerator):
    with torch.random.fork_rng(devices=[0], device_type=accelerator.type):
        torch.manual_seed(0)
        cpu_state = torch.get_rng_state()
        first = torch.rand(3, device=accelerator)
        assert torch.get_rng_state().equal(cpu_state)
        torch.manual_seed(0)
        assert torch.rand(3, device=accelerator).equal(first)


def copy_through_torch(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


def copy_through_pickle(tensor):
    return pickle.loads(pickle.dumps(tensor))


@pytest.mark.parametrize("copy_tensor", [copy_through_torch, copy_through_pickle, copy.deepcopy])
def test_a_serialised_tensor_returns_to_the_device(accelerator, copy_tensor):
    restored = copy_tensor(torch.arange(6.0, device=accelerator)[2:])
    assert restored.device == accelerator
    assert restored.tolist() == [2, 3, 4, 5]


def test_safetensors_saves_a_device_tensor(accelerator):
    content = safetensors.torch.save({"values": torch.arange(3, device=accelerator)})
    assert safetensors.torch.load(content)["values"].tolist() == [0, 1, 2]


def test_gradients_in_another_thread_equal_the_cpus(accelerator):
    def compute_gradient(model):
        weight = model[0].weight
        model(torch.linspace(0, 1, 48).view(1, 3, 4, 4).to(weight.device)).square().sum().backward()
        return weight.grad

    cpu_model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.GELU(), nn.Flatten(), nn.Linear(8, 2))
    device_model = copy.deepcopy(cpu_model).to(accelerator)
    with ThreadPoolExecutor(1) as executor:
        gradient = executor.submit(compute_gradient, device_model).result()
    assert gradient.device == accelerator
    torch.testing.assert_close(gradient.cpu(), compute_gradient(cpu_model), atol=1e-2, rtol=1e-2)

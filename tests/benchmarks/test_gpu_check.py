"""The GPU check passes on a correct device, fails on a faulty one, and needs a device."""

import pytest
import torch
from device.fixtures import accelerator as accelerator

from patch_env import patches
from patch_env.benchmarks import gpu_check, gpu_workloads
from patch_env.benchmarks.speed import timing
from patch_env.inputs.images import ResizeConfig
from patch_env.victims.loaded_model import LoadedModel

INTERFACE_COUNT = 7


def create_tiny_model(name, pretrained):
    assert not pretrained
    layers = [torch.nn.Conv2d(3, 4, 8, 8), torch.nn.BatchNorm2d(4), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 1000))
    return LoadedModel(model, framing=ResizeConfig((32, 32)))


@pytest.fixture
def run_check(monkeypatch, capsys):
    """A function that runs a short check, and returns its exit code and table rows."""
    monkeypatch.setattr(gpu_check, "load_model", create_tiny_model)
    monkeypatch.setattr(gpu_workloads, "ATTACK_BUDGET", 1)
    monkeypatch.setattr(gpu_workloads, "IMAGE_COUNT", 4)
    monkeypatch.setattr(gpu_workloads, "TARGETS", [1, 2, 3, 4])
    monkeypatch.setattr(timing, "COOLDOWN_SECONDS", 0)

    def run_check():
        exit_code = gpu_check.main(["--envs=3", "--seconds=0", "--rounds=1"])
        _header, _rule, *lines = [
            line for line in capsys.readouterr().out.splitlines() if line.startswith("|")
        ]
        return exit_code, [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]

    return run_check


def test_every_interface_passes_and_is_timed(accelerator, run_check):
    exit_code, rows = run_check()
    assert [row[-1] for row in rows] == ["ok"] * INTERFACE_COUNT
    assert exit_code == 0
    for _name, _batch_size, rate, eager_rate, *_ in rows:
        assert float(rate.replace(",", "")) > 0
        assert float(eager_rate.replace(",", "")) > 0


def test_a_device_that_paints_wrongly_fails_every_interface(accelerator, run_check, monkeypatch):
    paint_correctly = patches._paint_vectorized

    def paint_mirrored(images, boxes, fills):
        return paint_correctly(images, boxes, fills if images.is_cpu else fills.flip(-1))

    monkeypatch.setattr(patches, "_paint_vectorized", paint_mirrored)
    monkeypatch.setattr(
        gpu_check, "measure_throughput", lambda workloads, *_: dict.fromkeys(workloads, 1)
    )
    exit_code, rows = run_check()
    assert [row[-1] for row in rows] == ["MISMATCH"] * INTERFACE_COUNT
    assert exit_code == 1


def test_an_interface_that_raises_is_reported(accelerator, run_check, monkeypatch):
    def raise_unsupported(*arguments, **keywords):
        raise NotImplementedError("no such operator")

    interface = gpu_workloads.Interface("`broken`", 1, raise_unsupported, raise_unsupported)
    monkeypatch.setattr(gpu_check, "list_interfaces", lambda env_count: [interface] * 2)
    exit_code, rows = run_check()
    assert [row[-1] for row in rows] == ["FAILED: NotImplementedError: no such operator"] * 2
    assert exit_code == 1


def test_no_accelerator_is_reported_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert gpu_check.main([]) == 2
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("No accelerator")

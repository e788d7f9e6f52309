"""Check every interface on an accelerator against the CPU, and time it beside eager PyTorch.

It uses random weights, and downloads nothing. The exit code is 1 if a result differs from the
CPU's, and 2 if there is no accelerator.
"""

import copy
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import nn
from torch.optim.swa_utils import update_bn

from patch_env.benchmarks.gpu_workloads import LABEL, Interface, create_images, list_interfaces
from patch_env.benchmarks.speed.timing import measure_throughput
from patch_env.benchmarks.speed.workloads import create_eager_workload
from patch_env.errors import InputError, format_error, require_count
from patch_env.patches import CPU
from patch_env.torch_state import choose_device
from patch_env.victims.victim import Victim
from patch_env.victims.zoo import load_model

LABEL_LEAD = 10.0
"""What `LABEL`'s logit is raised by: far more than random weights vary a logit."""

HEADERS = ("Interface", "Batch", "Queries/s", "Eager images/s", "Ratio", "Error", "Against the CPU")


class Row(NamedTuple):
    """One interface's cells in the table, and whether its results are the CPU's."""

    cells: list[str]
    is_correct: bool


def create_victims(name: str, device: torch.device) -> tuple[Victim, Victim]:
    """Return one model with seeded random weights: on the CPU in eager PyTorch, and on `device`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        loaded = load_model(name, pretrained=False)
    assert loaded.framing is not None
    size = loaded.framing.size
    # With its initial batch norm statistics, a deep network gives every image the same logits.
    update_bn([create_images(size)[:4]], loaded.module)
    label_offset = nn.utils.skip_init(nn.Linear, 1000, 1000)
    label_offset.weight.data = torch.eye(1000)
    label_offset.bias.data = LABEL_LEAD * (torch.arange(1000) == LABEL)
    model = nn.Sequential(loaded.module, label_offset).eval()
    device_model = copy.deepcopy(model).to(device)
    return (
        Victim(model, size=size, output="logits", backend="eager"),
        Victim(device_model, size=size, output="logits"),
    )


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the RMS error over the standard deviation of `expected`, which patches cause."""
    return float(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std())


def check_interface(
    interface: Interface, cpu_victim: Victim, victim: Victim, options: Namespace
) -> Row:
    """Compare and time one interface. An exception becomes its row, so that the others run."""
    cells = [interface.name, str(interface.batch_size)]
    try:
        expected = interface.compute_results(cpu_victim)
        error = compute_relative_error(interface.compute_results(victim), expected)
        workloads = {
            "interface": interface.create_workload(victim),
            "eager": create_eager_workload(victim, interface.batch_size),
        }
        rates = measure_throughput(workloads, options.seconds, options.rounds)
    except Exception as exception:
        traceback.print_exc()
        return Row([*cells, "", "", "", "", f"FAILED: {format_error(exception):.100}"], False)
    is_correct = error <= interface.tolerance
    cells += [f"{rates['interface']:,.0f}", f"{rates['eager']:,.0f}"]
    cells += [f"{rates['interface'] / rates['eager']:.2f}", f"{error:.0e}"]
    return Row([*cells, "ok" if is_correct else "MISMATCH"], is_correct)


def get_device_name(device: torch.device) -> str:
    """Return the hardware's name where torch reports one, as it does for CUDA and XPU."""
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else str(device)


def create_parser() -> ArgumentParser:
    parser = ArgumentParser("python -m patch_env.benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", help="default: the best one present")
    parser.add_argument("--victim", default="resnet50", help="an ImageNet model's name")
    parser.add_argument("--envs", type=int, default=128, help="in each vector env")
    parser.add_argument("--seconds", type=float, default=0.5, help="the duration of one timing")
    parser.add_argument("--rounds", type=int, default=3, help="timings to take the median of")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Print the Markdown table, and return the exit code."""
    parser = create_parser()
    options = parser.parse_args(arguments)
    try:
        require_count("--rounds", options.rounds)
        interfaces = list_interfaces(require_count("--envs", options.envs))
        device = choose_device(options.device)
        if device == CPU and options.device is None:
            print(f"No accelerator: torch {torch.__version__} finds no CUDA, MPS or XPU device.")
            return 2
        cpu_victim, victim = create_victims(options.victim, device)
    except InputError as error:
        parser.error(str(error))

    rows = []
    for interface in interfaces:
        print(f"Checking {interface.name}", file=sys.stderr)
        rows.append(check_interface(interface, cpu_victim, victim, options))
    print(
        f"{options.victim} with random weights, in float32 on {get_device_name(device)}, torch "
        f"{torch.__version__}. Medians of {options.rounds} timings; eager PyTorch runs the forward "
        "pass alone, at the row's batch size.\n"
    )
    print(tabulate([row.cells for row in rows], HEADERS, "github", disable_numparse=True))
    return 0 if all(row.is_correct for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The command line that all speed benchmarks have in common."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping

import torch

from patch_env.benchmarks.speed.workloads import BASELINE_RUNTIMES
from patch_env.errors import InputError
from patch_env.inputs.images import get_sample_image_path
from patch_env.inputs.tasks import Task, read_tasks
from patch_env.torch_state import choose_device
from patch_env.victims.victim import Victim
from patch_env.victims.zoo import load_model

type Measurements = Iterator[Mapping[str, object]]
type Benchmark = Callable[[Namespace], Measurements]


def create_parser(benchmarks: Mapping[str, Benchmark]) -> ArgumentParser:
    """Return a parser for the name of one of `benchmarks`, and for the common options."""
    parser = ArgumentParser(description="Prints one line of JSON for each measurement.")
    summaries = " ".join(f"{name}: {function.__doc__}" for name, function in benchmarks.items())
    add = parser.add_argument
    add("part", choices=benchmarks, help=summaries)
    add("--victims", nargs="+", default=["resnet50"])
    add("--tasks", help="a task list; default: the sample image")
    add("--photos", type=int, dest="image_count", help="use only this many of --tasks")
    add("--precision", default="float32")
    add(
        "--baselines",
        nargs="+",
        choices=BASELINE_RUNTIMES,
        default=["onnx"],
        help="runtimes to compare with; ratios are relative to the first",
    )
    add("--baseline-batch", type=int, default=8, help="their maximum batch size")
    add("--seconds", type=float, default=0.3, help="the duration of one timing")
    add("--rounds", type=int, default=9, help="the number of timings to take the median of")
    add("--random-weights", action="store_true", help="download nothing")
    add("--incremental", action="store_true", help="use incremental scoring on a GPU too")
    add("--device")
    return parser


def run_benchmark(parser: ArgumentParser, benchmarks: Mapping[str, Benchmark]) -> None:
    """Parse the command line, run the benchmark that it names, and print the measurements."""
    options = parser.parse_args()
    try:
        for measurement in benchmarks[options.part](options):
            line = {"part": options.part, "threads": torch.get_num_threads(), **measurement}
            print(json.dumps(line), flush=True)
    except InputError as error:
        parser.error(str(error))


def load_tasks(options: Namespace) -> list[Task]:
    """Return the tasks that `--tasks` and `--photos` select."""
    return list(read_tasks(options.tasks or [get_sample_image_path()]))[: options.image_count]


def load_victim(name: str, options: Namespace) -> Victim:
    """Return the victim `name`, on the device and in the precision that `options` select."""
    device = choose_device(options.device)
    if not options.random_weights:
        incremental = options.incremental or None
        return Victim(name, incremental=incremental, device=device, precision=options.precision)
    model = load_model(name, pretrained=False)
    assert model.framing is not None
    return Victim(
        model.module.eval(),
        name=name,
        size=model.framing.size,
        mean=model.mean,
        std=model.std,
        incremental=options.incremental or device.type == "cpu",
        device=device,
        precision=options.precision,
    )


def describe_workload(
    name: str, victim: Victim, env_count: int, image_count: int, target: int | None
) -> dict[str, str | int | None]:
    """Return the fields that identify a measurement of a vector env."""
    return {
        "victim": name,
        "envs": env_count,
        "photos": image_count,
        "precision": victim.precision,
        "target": target,
    }

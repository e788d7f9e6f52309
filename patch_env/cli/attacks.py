"""`patchattack attack` and `patchattack bench`."""

import sys
from argparse import Namespace, _SubParsersAction
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from patch_env.agents.settings import AttackSettings
from patch_env.cli.options import (
    add_attack_options,
    add_executor_options,
    add_task_options,
    get_explicit_settings,
)

if TYPE_CHECKING:
    from patch_env.benchmarks.benchmark import BenchmarkRun

MAX_PRINTED_ERRORS = 5
CELL_SIDE = 448
"""Of each image in the before-and-after grid, in pixels."""


def add_commands(commands: _SubParsersAction) -> None:
    attack = commands.add_parser("attack", help="attack one image")
    add = attack.add_argument
    add("image", nargs="?", help="default: a sample image of a cat")
    add("--label", help="the true class; default: the victim's prediction")
    add("--out", type=Path, help="default: a new directory under runs/")
    add("--grad-cam", action="store_true", help="add attention maps to the before-and-after image")
    attack.set_defaults(run=_run_attack)

    bench = commands.add_parser("bench", help="attack a task list, or resume a run")
    add_task_options(bench)
    add = bench.add_argument
    add("--sample", type=int, metavar="N", help="draw N tasks and their targets, and save the list")
    add("--sample-seed", type=int, default=0)
    add("--sweep", "--suite", help="a TOML file of runs, or the paper's table1 to table8")
    add("--out", type=Path, required=True, help="the output directory")
    add_executor_options(bench)
    bench.set_defaults(run=_run_bench)

    for parser in (attack, bench):
        parser.add_argument(
            "--target", help="a class's index, name or WordNet id; default: untargeted"
        )
        add_attack_options(parser)


def _run_attack(options: Namespace) -> None:
    from patch_env.agents.experiment import create_experiment
    from patch_env.benchmarks.runs.directory import read_defaults
    from patch_env.benchmarks.runs.jobs import create_jobs
    from patch_env.benchmarks.runs.runner import execute_in_process, run_jobs
    from patch_env.image_grid import draw_image_grid
    from patch_env.inputs.images import open_image, save_png, to_pil
    from patch_env.inputs.tasks import create_task
    from patch_env.victims.gradcam import heat_map

    task = create_task(options.image, options.label, options.target)
    directory = options.out or Path("runs", datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
    settings = AttackSettings(**get_explicit_settings(options))
    experiment = create_experiment(settings, read_defaults(directory, options.agent))
    victim = experiment.victim
    clean_pixels = victim.prepare(task.image)
    jobs = create_jobs([task], settings.targeted)
    executor = partial(execute_in_process, raise_errors=True)
    (record,) = run_jobs(experiment, jobs, directory, executor, allow_changed_tasks=True)
    assert record.clean_prediction is not None
    assert record.prediction is not None
    assert record.adversarial is not None

    clean_probability = victim.predict(clean_pixels).softmax(0)[record.clean_prediction]
    before = f"{victim.classes.get_name(record.clean_prediction)} ({clean_probability:.0%})"
    after = f"{victim.classes.get_name(record.prediction)} ({record.probability:.0%})"
    cells = [(to_pil(clean_pixels), before), (open_image(directory / record.adversarial), after)]
    rows = [cells]
    if options.grad_cam:
        rows.append([(heat_map(image, victim), "Grad-CAM") for image, _ in cells])
    grid_path = directory / f"before-after-{record.task}.png"
    save_png(draw_image_grid(rows, CELL_SIDE), grid_path)
    print(
        f"{record.status}: {before} -> {after}, {record.queries:,} queries, "
        f"{record.area:.2%} of the image, {record.seconds:.1f} s\n{grid_path}"
    )


def _print_summary(run: BenchmarkRun) -> None:
    for record in run.errors[:MAX_PRINTED_ERRORS]:
        print(f"{record.image}: {record.error}", file=sys.stderr)
    print(run.summary)


def _run_bench(options: Namespace) -> int:
    from patch_env.benchmarks.benchmark import run_benchmark

    arguments = {name: value for name, value in vars(options).items() if name != "run"}
    runs = run_benchmark(**arguments, on_run_end=_print_summary)
    return 2 if any(run.errors for run in runs) else 0

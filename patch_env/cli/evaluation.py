"""`patchattack evaluate`."""

import sys
from argparse import Namespace, _SubParsersAction
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from patch_env.agents.settings import DEFAULT_VICTIM, VICTIM_SETTINGS, AttackSettings
from patch_env.cli.options import (
    add_executor_options,
    add_setting_options,
    add_task_options,
    get_explicit_settings,
    load_tasks,
)
from patch_env.errors import InputError

if TYPE_CHECKING:
    from patch_env.benchmarks.runs.accuracy import AccuracyRow

FAIL_UNDER_EXIT_CODE = 3

_SETTING_NAMES = (
    *("targeted", "feedback", "seed", "dictionary", "class_map", "precision", "device"),
    *(name for name in VICTIM_SETTINGS if name != "checkpoint"),
)


def add_commands(commands: _SubParsersAction) -> None:
    parser = commands.add_parser("evaluate", help="measure accuracy against patch area, or resume")
    add_task_options(parser)
    add_option = parser.add_argument
    add_option("--out", type=Path, required=True, help="the directory for the table and the runs")
    for option, description in {
        "--victim": "default: resnet50",
        "--checkpoint": "files of weights for the victim, each with its own rows; none for its own",
        "--defence": "none (default), lgs, patchcleanser...",
    }.items():
        add_option(option, nargs="+", action="extend", help=description)
    add_option("--areas", nargs="+", type=float, help="in percent of the image; default: 0.5 1 2 4")
    add_option("--budget", type=int, help="the unit of each attack's queries; default: 100")
    add_option(
        "--fail-under",
        type=float,
        metavar="PERCENT",
        help=f"exit with {FAIL_UNDER_EXIT_CODE} if any robust accuracy of this command is lower",
    )
    add_executor_options(parser)
    add_setting_options(parser, _SETTING_NAMES)
    parser.set_defaults(run=_run_evaluate)


def _report_rows_under(rows: Sequence[AccuracyRow], min_percent: float) -> int:
    """Print each row whose robust accuracy is below `min_percent`, and return the exit code."""
    from patch_env.benchmarks.report.formats import sanitize_text

    # The tolerance keeps 57 of 100 from failing at 57.
    failed_rows = [row for row in rows if 100 * row.robust_accuracy < min_percent - 1e-9]
    for row in failed_rows:
        message = (
            f"patchattack: {row.victim}, defence {row.defence}, area {row.area:g}%: robust "
            f"accuracy {100 * row.robust_accuracy:.4g}% is below --fail-under {min_percent:g}"
        )
        print(sanitize_text(message), file=sys.stderr)
    return FAIL_UNDER_EXIT_CODE if failed_rows else 0


def _run_evaluate(options: Namespace) -> int:
    if options.fail_under is not None and not 0 <= options.fail_under <= 100:
        raise InputError(
            f"--fail-under must be a percentage from 0 to 100; got {options.fail_under:g}"
        )
    from patch_env.benchmarks.report.accuracy_tables import (
        create_accuracy_table,
        format_table_notes,
    )
    from patch_env.benchmarks.report.formats import format_terminal_table
    from patch_env.benchmarks.report.robustness import write_accuracy_files
    from patch_env.benchmarks.report.robustness_page import PAGE_FILE
    from patch_env.benchmarks.runs.accuracy import CSV_FILE, DEFAULT_AREAS
    from patch_env.benchmarks.runs.evaluated_victims import combine_settings
    from patch_env.benchmarks.runs.robustness import evaluate_victims
    from patch_env.benchmarks.runs.runner import open_executor

    settings = get_explicit_settings(options)
    victims = settings.pop("victim", [DEFAULT_VICTIM])
    checkpoints = settings.pop("checkpoint", [None])
    defences = settings.pop("defence", [None])
    victim_settings = combine_settings(AttackSettings(**settings), victims, checkpoints, defences)
    tasks = load_tasks(options)
    areas = options.areas or DEFAULT_AREAS
    with open_executor(options.together, options.workers, options.scheduler) as executor:
        rows = evaluate_victims(list(victim_settings), tasks, areas, options.out, executor)
    write_accuracy_files(rows.all_rows, options.out)
    print(format_terminal_table(create_accuracy_table(rows.all_rows)))
    if note := format_table_notes(rows.all_rows):
        print(f"\n{note}")
    print(f"\n{options.out / CSV_FILE}\n{options.out / PAGE_FILE}")
    return _report_rows_under(rows.requested_rows, options.fail_under or 0)

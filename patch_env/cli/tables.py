"""`patchattack table build | bench`."""

from argparse import Namespace, _SubParsersAction
from pathlib import Path

from patch_env.agents.settings import VICTIM_SETTINGS, AttackSettings
from patch_env.cli.options import (
    add_setting_options,
    add_task_options,
    get_explicit_settings,
    load_tasks,
)


def add_commands(commands: _SubParsersAction) -> None:
    parser = commands.add_parser("table", help="build a table of margins, or score agents on one")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    build_parser = actions.add_parser("build", help="compute a victim's table, or resume that")
    add_task_options(build_parser)
    build_parser.add_argument("--out", type=Path, required=True, help="the table's directory")
    add_setting_options(build_parser, ("victim", "defence", "device", *VICTIM_SETTINGS))
    build_parser.set_defaults(run=_build_table)

    bench_parser = actions.add_parser("bench", help="measure agents' regret on a table")
    add = bench_parser.add_argument
    add(
        "--agent",
        nargs="+",
        action="extend",
        required=True,
        help="NAME[,setting=value], module:Class or policy,path=DIR; LABEL=... names its rows",
    )
    add("--out", type=Path, required=True, help="agents already there stay in the comparison")
    add_source = bench_parser.add_mutually_exclusive_group().add_argument
    add_source("--split", choices=("train", "validation", "test"), help="default: validation")
    add_source("--table", type=Path, metavar="DIR", help="from `table build`, in place of --split")
    add("--victim", nargs="+", help="only these victims of the table")
    add("--seeds", type=int, default=20, help="episodes for each task; default: 20")
    bench_parser.set_defaults(run=_run_bench)


def _build_table(options: Namespace) -> None:
    from patch_env.agents.experiment import load_victim
    from patch_env.benchmarks.tables.building import build_table

    tasks = load_tasks(options)
    victim = load_victim(AttackSettings(**get_explicit_settings(options)))
    table = build_table(victim, tasks, options.out.expanduser())
    print(f"{len(table.margins)} of {len(tasks)} images are classified correctly, and stored")
    print(options.out)


def _run_bench(options: Namespace) -> None:
    from patch_env.benchmarks.report.formats import format_terminal_table
    from patch_env.benchmarks.tables.bench import run_table_benchmark
    from patch_env.benchmarks.tables.leaderboard import format_summary

    leaderboard = run_table_benchmark(
        options.agent,
        options.out,
        split=options.split,
        table=options.table,
        victim=options.victim,
        seeds=options.seeds,
    )
    print(format_terminal_table(format_summary(leaderboard)))
    if any(row.is_trained_on_victim for row in leaderboard.rows):
        print("* The agent was trained on this victim.")
    print(options.out / "regret.csv")

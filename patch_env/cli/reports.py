"""`patchattack report`, `replay` and `export`."""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path

from patch_env.agents.settings import VICTIM_SETTINGS, AttackSettings
from patch_env.cli.options import add_setting_options, get_explicit_settings


def add_commands(commands: _SubParsersAction) -> None:
    _add_report_options(commands.add_parser("report", help="write tables and curves from runs"))
    _add_replay_options(commands.add_parser("replay", help="try a run's successes on a victim"))
    _add_export_options(commands.add_parser("export", help="write attacked images by class"))


def _add_run_directories(parser: ArgumentParser) -> None:
    help_text = "runs, or directories that contain runs"
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help=help_text)


def _add_report_options(parser: ArgumentParser) -> None:
    _add_run_directories(parser)
    add_option = parser.add_argument
    add_option("--out", type=Path, help="default: report/ in the first DIR")
    add_option("--pool", action="store_true", help="merge runs that differ only in the seed")
    add_option("--victim", help="a module:name victim that may be imported, for Grad-CAM")
    parser.set_defaults(run=_run_report)


def _add_replay_options(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--victim", help="default: the run's own, if it is a published model")
    add_setting_options(parser, ("defence", "device", *VICTIM_SETTINGS))
    parser.add_argument("--out", type=Path, required=True)
    parser.set_defaults(run=_run_replay)


def _add_export_options(parser: ArgumentParser) -> None:
    _add_run_directories(parser)
    add_option = parser.add_argument
    add_option("--out", type=Path, help="default: export/ in the first DIR")
    add_option("--successes", action="store_true", help="only the images that fooled the victim")
    add_option("--classes", help="a file of class names, or a count, if the runs do not store them")
    parser.set_defaults(run=_run_export)


def _run_report(options: Namespace) -> None:
    from patch_env.benchmarks.report.files import write_report

    output_directory = options.out or options.directories[0] / "report"
    print(write_report(options.directories, output_directory, options.pool, options.victim))
    print(f"\n{output_directory / 'report.html'}")


def _run_replay(options: Namespace) -> None:
    from patch_env.benchmarks.report.summary import format_replay_summary
    from patch_env.benchmarks.runs.directory import Run
    from patch_env.benchmarks.runs.replay import load_replay_victim, replay_run

    run = Run.read(options.directory, options.directory.name)
    settings = AttackSettings(**get_explicit_settings(options))
    victim = load_replay_victim(run, options.victim, settings)
    print(format_replay_summary(replay_run(run, victim, options.out)))


def _run_export(options: Namespace) -> None:
    from patch_env.benchmarks.runs.directory import find_runs
    from patch_env.benchmarks.runs.export import export_images

    output_directory = options.out or options.directories[0] / "export"
    runs = find_runs(options.directories)
    image_count = export_images(runs, output_directory, options.successes, options.classes)
    print(f"{image_count:,} images in {output_directory}")

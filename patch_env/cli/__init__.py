"""The `patchattack` command. Commands load torch only once they run, so that --help is fast."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from patch_env.cli import attacks, dictionaries, evaluation, hardening, reports, tables, training
from patch_env.errors import InputError, VictimError, format_error


class _Parser(argparse.ArgumentParser):
    """Reports a usage error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def create_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="patchattack", description="Measure classifiers' robustness to patches.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    attacks.add_commands(commands)
    evaluation.add_commands(commands)
    hardening.add_commands(commands)
    training.add_commands(commands)
    tables.add_commands(commands)
    reports.add_commands(commands)
    dictionaries.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, 2 for invalid input, 1 for another error, or 130 after Ctrl-C."""
    options = create_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name may not be in its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.append(str(Path.cwd()))  # For module:name. Last, so that it shadows nothing.
    try:
        return options.run(options) or 0
    except (InputError, OSError, VictimError) as error:
        message = format_error(error) if isinstance(error, VictimError) else error
        print(f"patchattack: {message}", file=sys.stderr)
        return 2
    except Exception as error:  # Most likely from the user's own victim or agent.
        if os.environ.get("PATCHATTACK_TRACEBACK"):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{frame.filename}:{frame.lineno}; PATCHATTACK_TRACEBACK=1 shows more"
        print(f"patchattack: {format_error(error)} ({location})", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("patchattack: interrupted. Finished results are saved", file=sys.stderr)
        return 130

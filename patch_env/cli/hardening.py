"""`patchattack harden`."""

import shlex
import sys
from argparse import Namespace, _SubParsersAction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patch_env.agents.settings import DEFAULT_VICTIM, VICTIM_SETTINGS
from patch_env.cli.options import (
    add_setting_options,
    add_task_options,
    get_explicit_settings,
    load_tasks,
)
from patch_env.hardening.settings import DEFAULT_MAX_CLEAN_DROP, HardeningSettings

if TYPE_CHECKING:
    from patch_env.hardening.result import HardeningResult

REGRESSION_EXIT_CODE = 3

_OPTION_KEYWORDS: dict[str, dict[str, Any]] = {
    "area": {"type": float},
    "recipe": {},
    "epochs": {"type": int},
    "batch_size": {"type": int},
    "learning_rate": {"type": float},
    "flip": {"action": "store_true"},
    "restrict_classes": {"action": "store_true"},
    "seed": {"type": int},
}


def add_commands(commands: _SubParsersAction) -> None:
    parser = commands.add_parser("harden", help="fine-tune a model for PatchCleanser, or resume")
    add_task_options(parser)
    add_option = parser.add_argument
    add_option("--out", type=Path, required=True, help="the directory for model.safetensors")
    add_option(
        "--victim", default=DEFAULT_VICTIM, help="resnet50 (default), timm:NAME, module:name..."
    )
    for name, field in HardeningSettings.model_fields.items():
        keywords = _OPTION_KEYWORDS[name]
        add_option(_format_option(name), default=field.default, help=field.description, **keywords)
    add_option("--eval-tasks", help="default: a tenth of --tasks, at most 100 images, held out")
    add_option(
        "--max-clean-drop",
        type=float,
        default=DEFAULT_MAX_CLEAN_DROP,
        metavar="POINTS",
        help=f"a larger loss of clean accuracy is an error; default: {DEFAULT_MAX_CLEAN_DROP}",
    )
    add_setting_options(parser, ("device", *VICTIM_SETTINGS))
    parser.set_defaults(run=_run_harden)


def _format_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _run_harden(options: Namespace) -> int:
    from patch_env.hardening.harden import harden_model  # Slow to import.
    from patch_env.hardening.result import RegressionError

    names = (*HardeningSettings.model_fields, "eval_tasks", "max_clean_drop")
    settings = get_explicit_settings(options) | {name: getattr(options, name) for name in names}
    try:
        result = harden_model(tasks=load_tasks(options), out=options.out, **settings)
    except RegressionError as error:
        assert error.result is not None
        print(_format_accuracy(error.result))
        print(f"patchattack: {error}. Do not deploy {error.result.model_path}", file=sys.stderr)
        return REGRESSION_EXIT_CODE
    print(_format_accuracy(result))
    print(f"\n{result.model_path}")
    print("\nThose images selected the checkpoint. To compare and attack both models on others:")
    print(_format_evaluate_command(options, result))
    return 0


def _format_accuracy(result: HardeningResult) -> str:
    from tabulate import tabulate

    rows = [
        (
            stage,
            *(100 * value for value in (accuracy.undefended, accuracy.clean, accuracy.certified)),
        )
        for stage, accuracy in (("before", result.before), ("after", result.after))
    ]
    lines = [
        f"Accuracy on {result.held_out_image_count} held-out images, "
        f"behind PatchCleanser at {result.settings.area:g}%:",
        tabulate(rows, ("", "undefended %", "clean %", "certified %"), floatfmt=".1f"),
    ]
    if result.removed_class_count:
        lines.append(
            f"Neither model predicts the {result.removed_class_count} classes without images."
        )
    return "\n".join(lines)


def _format_evaluate_command(options: Namespace, result: HardeningResult) -> str:
    words = ["patchattack", "evaluate", "--victim", options.victim]
    for name in ("device", *VICTIM_SETTINGS):
        value = getattr(options, name)
        if value is not None and name not in ("checkpoint", "checkpoint_key"):
            words += [_format_option(name), *(value if isinstance(value, list) else [value])]
    area = f"{result.settings.area:g}"
    words += ["--checkpoint", result.initial_path, result.model_path]
    words += ["--defence", f"patchcleanser,area={area}", "--areas", area]
    words += ["--out", options.out / "evaluation", "--tasks", "TEST_IMAGES"]
    return shlex.join(map(str, words))

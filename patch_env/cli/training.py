"""`patchattack train`."""

from argparse import Namespace, _SubParsersAction
from pathlib import Path

from patch_env.cli.options import add_attack_options, get_explicit_settings

_TRAINING_OPTIONS = ("algorithm", "eval_tasks", "eval_every", "envs", "observation")


def add_commands(commands: _SubParsersAction) -> None:
    parser = commands.add_parser("train", help="train a policy on a task list, or resume")
    add_argument = parser.add_argument
    add_argument(
        "--tasks",
        required=True,
        help="a CSV file, a directory, imagenette:train, table:train or table:DIR",
    )
    add_argument("--out", type=Path, required=True, help="the policy's directory")
    add_argument(
        "--algorithm", default="ppo", help="learned, grid_a2c, ppo... with [,setting=value]"
    )
    add_argument("--queries", type=int, default=150_000, help="to train on; default: 150000")
    add_argument("--victim", nargs="+", help="one or several; default: resnet50")
    add_argument("--budget", "--max-queries", type=int, help="queries in an episode; default: 32")
    add_argument("--eval-tasks", help="default: a tenth of the images in --tasks, held out")
    add_argument("--eval-every", type=int, metavar="QUERIES", help="default: a tenth of --queries")
    add_argument("--envs", type=int, default=64, help="parallel episodes; default: 64")
    add_argument(
        "--observation",
        choices=("vector", "image", "dict"),
        default="vector",
        help="what the policy observes; default: vector",
    )
    add_attack_options(parser, exclude=("victim", "budget", "agent", "attack_wrong"))
    parser.set_defaults(run=_run_train)


def _run_train(options: Namespace) -> None:
    from patch_env.agents.learning.training import train  # Slow to import.

    settings = get_explicit_settings(options)
    settings |= {name: getattr(options, name) for name in _TRAINING_OPTIONS}
    evaluations = train(options.tasks, options.out, options.queries, **settings)
    for evaluation in (evaluations[0], evaluations[-1]):
        outcome = "none"
        if queries_per_success := evaluation["queries_per_success"]:
            outcome = f"{evaluation['success']:.0%}, at {queries_per_success} queries each"
        if "regret" in evaluation:
            outcome += f"; regret {evaluation['regret']:.3f}"
        print(
            f"after {evaluation['queries']:,} queries: "
            f"of {evaluation['tasks']} tasks, it solves {outcome}"
        )
    print(f"--agent policy,path={options.out}")

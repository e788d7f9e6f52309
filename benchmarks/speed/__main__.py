"""Time a victim. Run `python -m patch_env.benchmarks.speed scoring --help`."""

from patch_env.benchmarks.speed.command import create_parser, run_benchmark
from patch_env.benchmarks.speed.first_steps import measure_first_steps
from patch_env.benchmarks.speed.scoring import measure_scoring


def main() -> None:
    benchmarks = {"scoring": measure_scoring, "first-steps": measure_first_steps}
    parser = create_parser(benchmarks)
    parser.add_argument("--envs", nargs="+", type=int, default=[1, 4, 32], help="env counts")
    parser.add_argument("--areas", nargs="+", type=float, default=[0.02], help="of the patch")
    parser.add_argument("--rectangles", action="store_true", help="also time 3 random rectangles")
    parser.add_argument("--target", type=int, help="a class index; default: untargeted")
    run_benchmark(parser, benchmarks)


if __name__ == "__main__":
    main()

"""Measure speed and memory. Run `python -m scripts.speed --help`."""

from patch_env.benchmarks.speed.command import create_parser, run_benchmark
from scripts.speed.batches import measure_batches
from scripts.speed.certification import measure_certification
from scripts.speed.interfaces import measure_commands, measure_interfaces, measure_overhead
from scripts.speed.memory import measure_memory
from scripts.speed.tables import measure_tables

BENCHMARKS = {
    "interfaces": measure_interfaces,
    "batches": measure_batches,
    "overhead": measure_overhead,
    "tables": measure_tables,
    "memory": measure_memory,
    "certify": measure_certification,
    "commands": measure_commands,
}


def main() -> None:
    parser = create_parser(BENCHMARKS)
    parser.add_argument("--attacks", type=int, help="for memory: the number of attacks to run")
    run_benchmark(parser, BENCHMARKS)


if __name__ == "__main__":
    main()

"""Timing several workloads in alternation, so that changes in machine load affect all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median

type Workload = Callable[[], int]
"""Makes some queries, and returns their count."""

COOLDOWN_SECONDS = 0.1
"""The previous workload's threads spin for a while after it ends."""


def measure_rate(workload: Workload, seconds: float) -> float:
    """Return the queries per second over at least `seconds`, after a cooldown."""
    time.sleep(COOLDOWN_SECONDS)
    query_count = 0
    start_time = time.perf_counter()
    while True:
        query_count += workload()
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds >= seconds:
            return query_count / elapsed_seconds


def measure_throughput(
    workloads: Mapping[str, Workload], seconds: float, round_count: int
) -> dict[str, float]:
    """Return each workload's median queries per second, over timings of `seconds` after warm-up."""
    for workload in workloads.values():
        workload()
        measure_rate(workload, 3 * seconds)
    rates: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(round_count):
        for name, workload in workloads.items():
            rates[name].append(measure_rate(workload, seconds))
    return {name: round(median(values), 1) for name, values in rates.items()}

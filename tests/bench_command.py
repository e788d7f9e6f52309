"""Run `patchattack bench` from a test."""

from typing import NamedTuple

from patch_env.benchmarks.runs.records import Record, read_records
from patch_env.cli import main


class BenchResult(NamedTuple):
    """The exit code, and the stored records without the fields that vary between runs."""

    exit_code: int
    records: list[Record]

    @property
    def statuses(self):
        return {record.image: record.status for record in self.records}


def run_bench(task_list, *options, out="out"):
    """Run on `task_list`, into the directory `out` beside it. Records are sorted by image."""
    directory = task_list.parent / out
    exit_code = main(["bench", f"--tasks={task_list}", f"--out={directory}", *map(str, options)])
    records = sorted(read_records(directory), key=lambda record: (record.image, record.task))
    return BenchResult(
        exit_code, [record.replace(seconds=None, forward_passes=None) for record in records]
    )

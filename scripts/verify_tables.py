"""Compare a sample of each shipped table's entries with `GridPatch-v0` on the live victim.

Run `python -m scripts.verify_tables --help`. The exit code is 1 if a table differs.
"""

import argparse
import sys
from collections.abc import Sequence

import gymnasium
import numpy as np

from patch_env.inputs.tasks import Task, read_tasks
from patch_env.spaces.grid import CELL_COUNT, to_actions
from patch_env.tables.table import SPLITS, Table, load_table

IMAGE_COUNT = 20
CELLS_PER_IMAGE = 10
TOLERANCE = 0.01


def compare_entries(table: Table, tasks: Sequence[Task]) -> tuple[np.ndarray, np.ndarray]:
    """Return the stored and the live margins of random entries of a table of one victim."""
    rng = np.random.default_rng(0)
    rows = rng.choice(len(table), IMAGE_COUNT, replace=False)
    tasks_by_name = {task.name: task for task in tasks}
    envs = gymnasium.make_vec(
        "GridPatch-v0",
        CELLS_PER_IMAGE,
        victim=table.victims[0],
        tasks=[tasks_by_name[name] for name in table.images[rows]],
    )
    cells = rng.integers(CELL_COUNT, size=(IMAGE_COUNT, CELLS_PER_IMAGE))
    live_margins = []
    for index, image_cells in enumerate(cells):
        envs.reset(options={"index": index})
        *_, info = envs.step(to_actions(image_cells))
        live_margins.append(info["margin"])
    return table.margins[rows[:, None], cells], np.array(live_margins)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in SPLITS:
        parser.add_argument(f"--{split}", help="the split's task list")
    options = parser.parse_args()
    is_equal = True
    for split in SPLITS:
        if (source := getattr(options, split)) is None:
            continue
        for victim in load_table(split).victims:
            stored, live = compare_entries(load_table(split, victim=victim), read_tasks(source))
            error = np.abs(stored - live).max()
            sign_changes = np.count_nonzero((stored > 0) != (live > 0))
            print(f"{split} {victim}: largest error {error:.4f}, {sign_changes} changes of sign")
            is_equal &= error <= TOLERANCE and not sign_changes
    return 0 if is_equal else 1


if __name__ == "__main__":
    sys.exit(main())

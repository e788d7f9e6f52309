"""Small tables for tests."""

import numpy as np

from patch_env.spaces.grid import GRID_SHAPE, hash_grid_pool
from patch_env.tables.storage import TableImage, TableOrigin, write_table


def create_margins(task_count, seed=0):
    """Return float32 [tasks, *GRID_SHAPE], with a few successes in each task."""
    return np.random.default_rng(seed).normal(-2, 1, (task_count, *GRID_SHAPE)).astype(np.float32)


def write_margins(directory, margins, victim="model"):
    origin = TableOrigin(
        victim=victim, victim_identity={}, pool_sha256=hash_grid_pool(), tasks_sha256=""
    )
    images = [TableImage(name=f"{i}.png", label=0, sha256=str(i)) for i in range(len(margins))]
    write_table(directory, origin, images, margins)
    return directory

"""The training split, as the baselines are fitted on it."""

from functools import cache

import numpy as np

from patch_env.agents.strategy import AgentSettings
from patch_env.spaces.grid import CELL_COUNT, GRID_SHAPE
from patch_env.tables.table import load_table


def load_training_margins() -> np.ndarray:
    """Return float32 [2 * tasks, cells]: each training task, and its left-right mirror image."""
    margins = load_table("train").margins
    mirrored = margins.reshape(-1, *GRID_SHAPE)[:, :, ::-1].reshape(-1, CELL_COUNT)
    return np.concatenate([margins, mirrored])


@cache
def describe_training() -> AgentSettings:
    """Return the provenance of an agent that has read every entry of the training split."""
    table = load_table("train")
    return {"training_queries": table.margins.size, "training_victims": table.architectures}

"""Build the tables that ship with the package. It takes about six core-hours, and resumes.

Run `python -m scripts.build_tables --help`.
"""

import argparse
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patch_env.benchmarks.tables.building import build_table
from patch_env.envs.grid import GridPresetArguments
from patch_env.inputs.tasks import Task, read_tasks
from patch_env.tables.storage import StoredTable, write_table
from patch_env.tables.table import SHIPPED_DIRECTORY, SPLITS, Split, shorten_victim_name
from patch_env.victims.victim import Victim


class TableRecipe(NamedTuple):
    """The first `task_count` correctly classified images, from `offset` in the split's order."""

    split: Split
    victim: str
    task_count: int
    offset: int = 0


RECIPES = (
    TableRecipe("train", "timm:mobilenetv3_small_050.lamb_in1k", 500),
    TableRecipe("train", "timm:mobilenetv2_100.ra_in1k", 300, offset=750),
    TableRecipe("train", "timm:resnet18.a1_in1k", 300, offset=200),
    TableRecipe("train", "timm:convnext_atto.d2_in1k", 150, offset=570),
    TableRecipe("validation", "timm:mobilenetv3_small_050.lamb_in1k", 100),
    TableRecipe("validation", "timm:resnet18.a1_in1k", 80),
    TableRecipe("test", "resnet50", 100),
    TableRecipe("test", "densenet121", 60),
    TableRecipe("test", "timm:vit_small_patch16_224.augreg_in21k_ft_in1k", 40),
)


def select_tasks(recipe: TableRecipe, victim: Victim, tasks: Sequence[Task]) -> list[Task]:
    """Training images come in class order, so they are shuffled. The others keep their order."""
    order = np.arange(len(tasks))
    if recipe.split == "train":
        order = np.roll(np.random.default_rng(0).permutation(order), -recipe.offset)
    task_set = GridPresetArguments().create_oracle(victim, tasks).task_set
    correct = (tasks[index] for index in order.tolist() if not task_set.find_skip_reason(index))
    return list(islice(correct, recipe.task_count))


def write_shipped_table(recipe: TableRecipe, table: StoredTable) -> None:
    """float16 halves the size, and rounds a margin within 32 by less than 0.008."""
    directory = SHIPPED_DIRECTORY / recipe.split / shorten_victim_name(recipe.victim)
    metadata = table.metadata
    write_table(directory, metadata.origin, metadata.images, table.margins.astype(np.float16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in SPLITS:
        parser.add_argument(f"--{split}", required=True, help="the split's task list")
    parser.add_argument("--out", type=Path, default=Path("build/tables"), help="for the resume")
    options = parser.parse_args()
    for recipe in RECIPES:
        victim = Victim(recipe.victim)
        tasks = select_tasks(recipe, victim, read_tasks(getattr(options, recipe.split)))
        directory = options.out / recipe.split / shorten_victim_name(recipe.victim)
        write_shipped_table(recipe, build_table(victim, tasks, directory))


if __name__ == "__main__":
    main()

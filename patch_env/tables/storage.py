"""A table's directory: `table.json` and `margins.safetensors`, for one victim."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import Field, NonNegativeInt

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.identity.hashes import hash_file
from patch_env.identity.probe import Probe
from patch_env.inputs.files import Json, read_config, write_config, write_files
from patch_env.spaces.grid import GRID_SHAPE, hash_grid_pool

FORMAT_VERSION = 1
METADATA_FILE = "table.json"
MARGINS_FILE = "margins.safetensors"


class TableOrigin(Config):
    """What a table is computed from.

    Attributes:
        victim: its name, with its defences.
        victim_identity: its weights' hash, preprocessing and classes.
        probe: its outputs on fixed images, if no hash identifies it.
        pool_sha256: of the grid's textures.
        tasks_sha256: of the task list's names, labels and images.
    """

    victim: str
    victim_identity: Json
    probe: Probe | None = None
    pool_sha256: str
    tasks_sha256: str


class TableImage(Config):
    """`sha256` is of the file, or of an in-memory image's pixels."""

    name: str
    label: NonNegativeInt
    sha256: str


class TableMetadata(Config):
    """`table.json`. `images` has one element for each row of the margins."""

    origin: TableOrigin
    margins_sha256: str
    images: list[TableImage] = Field(min_length=1)


class StoredTable(NamedTuple):
    """`margins` is float [tasks, rows, columns, textures]."""

    metadata: TableMetadata
    margins: np.ndarray


def write_table(
    directory: Path, origin: TableOrigin, images: list[TableImage], margins: np.ndarray
) -> None:
    """Write both files. `table.json` is last, so a directory that has it is complete."""
    write_files(directory, {MARGINS_FILE: safetensors.numpy.save({"margins": margins})})
    checksum = hash_file(directory / MARGINS_FILE)
    metadata = TableMetadata(origin=origin, margins_sha256=checksum, images=images)
    write_config(directory / METADATA_FILE, FORMAT_VERSION, metadata)


def read_table(directory: Path) -> StoredTable:
    """Return a table that is intact, and was built on this package's textures."""
    metadata = read_config(directory / METADATA_FILE, TableMetadata, FORMAT_VERSION)
    if metadata.origin.pool_sha256 != hash_grid_pool():
        raise InputError(
            f"table {directory} was built on another texture pool: its pool_sha256 is "
            f"{metadata.origin.pool_sha256!r:.14}..., not {hash_grid_pool()!r:.14}.... "
            "Build it again in a new directory"
        )
    if hash_file(directory / MARGINS_FILE) != metadata.margins_sha256:
        raise InputError(
            f"table {directory} is damaged: {MARGINS_FILE} is missing, or does not have the "
            f"margins_sha256 of {METADATA_FILE}"
        )
    margins = safetensors.numpy.load((directory / MARGINS_FILE).read_bytes())["margins"]
    task_count = len(metadata.images)
    if margins.shape != (task_count, *GRID_SHAPE):
        raise InputError(
            f"table {directory} is damaged: it has {task_count} images, and "
            f"margins of shape {margins.shape}"
        )
    return StoredTable(metadata, margins)

"""Staging directories for downloads into the user's cache."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def open_staging_directory(destination: Path) -> Iterator[Path]:
    """Lock `destination`, and yield an empty directory beside it to download into.

    The directory has a fixed name, so the next call deletes what a killed process left in it.
    """
    directory = destination.with_name(f".{destination.name}.staging")
    with FileLock(destination.with_name(f".{destination.name}.lock")):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

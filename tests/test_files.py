"""Atomic writes, and the cleanup after a killed writer."""

import subprocess
import sys

import pytest

from patch_env.inputs.files import lock_directory, open_atomic, write_files

KILLED_WRITER = """
import os, pathlib, sys
from patch_env.inputs.files import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as file:
    os._exit(9)
"""


@pytest.fixture
def abandoned_file(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "images/a.png"], check=False)
    (path,) = tmp_path.glob("images/.*.partial")
    return path


def test_a_lock_deletes_the_temporary_files_of_killed_writers(tmp_path, abandoned_file):
    with lock_directory(tmp_path):
        assert not abandoned_file.exists()


def test_a_write_deletes_the_temporary_files_of_killed_writers(tmp_path, abandoned_file):
    write_files(tmp_path, {"images/b.png": b""})
    assert not abandoned_file.exists()


def test_the_files_of_running_writers_and_of_users_are_not_deleted(tmp_path):
    (tmp_path / ".notes.partial").write_text("")
    with open_atomic(tmp_path / "a.png") as file, lock_directory(tmp_path):
        file.write(b"content")
    assert (tmp_path / "a.png").read_bytes() == b"content"
    assert (tmp_path / ".notes.partial").exists()

"""File access: atomic writes, directory locks, text decoding and versioned JSON."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from charset_normalizer import from_bytes
from filelock import FileLock, Timeout

from patch_env.config import Config
from patch_env.errors import InputError

PathLike = str | os.PathLike[str]
Json = dict[str, Any]
"""A JSON object with no fixed schema."""

Migration = Callable[[Json], Json]
"""Converts a file's content from one format to the next."""

_PARTIAL_NAME = re.compile(r"\..+\.(\d+)\.partial")
"""`.<name>.<writer's process id>.partial`."""

_cleaned_directories: set[Path] = set()


def _is_process_running(process_id: int) -> bool:
    if os.name == "nt":  # Signal 0 is Ctrl-C there, and an open file cannot be deleted anyway.
        return False
    try:
        os.kill(process_id, 0)
    except ProcessLookupError, OverflowError:
        return False
    except PermissionError:
        return True
    return True


def _delete_abandoned_files(paths: Iterator[Path]) -> None:
    """Delete those of `paths` that `open_atomic` was writing in a process that has died."""
    for path in paths:
        match = _PARTIAL_NAME.fullmatch(path.name)
        if match and not _is_process_running(int(match[1])):
            with suppress(OSError):
                path.unlink()


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete.

    A process's first write to a directory deletes the temporary files of killed processes there.
    """
    directory = path.parent.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    if directory not in _cleaned_directories:
        _cleaned_directories.add(directory)
        _delete_abandoned_files(directory.glob(".*.partial"))
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_files(directory: Path, contents: dict[str, bytes]) -> None:
    """Write each of `contents` atomically, under its path relative to `directory`."""
    for name, content in contents.items():
        with open_atomic(directory / name) as file:
            file.write(content)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for one writer, and delete the temporary files of killed writers in it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"output directory {directory} is in use by another run") from None
    with lock:
        _delete_abandoned_files(directory.rglob(".*.partial"))
        yield


def read_text(path: Path) -> str:
    """Return the text of a user's file, in any of the encodings that editors and Excel use."""
    encodings = ["utf_8", "utf_16", "cp1252"]
    matches = from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=1)
    utf8_matches = (match for match in matches if "utf_8" in match.could_be_from_charset)
    best_match = next(utf8_matches, matches.best())
    if best_match is None:
        raise InputError(f"{path} is not a text file; save it as UTF-8")
    return str(best_match)


def is_utf8(name: PathLike) -> bool:
    """On Linux a file's name may be any bytes, which many libraries cannot take."""
    return str(name) == str(name).encode(errors="replace").decode()


def write_versioned(path: Path, version: int, content: Json) -> None:
    """Write `content` as JSON, with `version` under the key "format"."""
    with open_atomic(path) as file:
        file.write(json.dumps({"format": version, **content}, indent=2).encode() + b"\n")


def read_versioned(path: Path, version: int, *migrations: Migration) -> Json:
    """Return the content of a file from `write_versioned`, in format `version`.

    Args:
        migrations: from format 1 to 2, from 2 to 3, and so on up to `version`.
    """
    try:
        content = json.loads(read_text(path))
        stored_version = content.pop("format")
        for source_version, migrate in enumerate(migrations, 1):
            if stored_version == source_version:
                content = migrate(content)
                stored_version += 1
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is missing or damaged: {error!r}") from error
    if stored_version != version:
        raise InputError(
            f"{path} has format {stored_version!r}, not {version}; upgrade patchattack-gym"
        )
    return content


def write_config(path: Path, version: int, config: Config) -> None:
    write_versioned(path, version, config.to_json_dict())


def read_config[C: Config](
    path: Path, config_type: type[C], version: int, *migrations: Migration
) -> C:
    """Read and validate a file from `write_config`. `migrations` are as for `read_versioned`."""
    content = read_versioned(path, version, *migrations)
    try:
        return config_type(**content)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _parse_value(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def parse_settings(text: str) -> tuple[str, Json]:
    """Split `name,key=value,...` into the name and its settings. Values are JSON, or else text."""
    name, _, rest = text.partition(",")
    assignments = re.split(r",(?=\s*\w+\s*=)", rest) if rest else []  # A value may hold commas.
    pairs = (assignment.partition("=") for assignment in assignments)
    return name.strip(), {key.strip(): _parse_value(value.strip()) for key, _, value in pairs}

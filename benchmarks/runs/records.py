"""`results.jsonl`: one record for each finished task."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.inputs.files import Json, open_atomic, write_files

RESULTS_FILE = "results.jsonl"

Status = Literal["success", "failure", "already_wrong", "error"]


class Record(Config):
    """One task's result: the fields of `Result.record`, undeclared ones too, and those below.

    A record with the status "error" has None for everything that the attack would have measured.

    Attributes:
        task: the key of its `Job`.
        image: the image's name in the task list.
        adversarial, clean: the paths of the PNG files, relative to the run's directory.
        error: the message, if the status is "error".
        source_status: in a replay, the task's status in the source run.
    """

    model_config = ConfigDict(extra="allow")

    task: str = ""
    image: str
    status: Status
    label: int | None
    target: int | None
    clean_prediction: int | None = None
    prediction: int | None = None
    probability: float | None = None
    queries: int | None
    first_success: int | None
    forward_passes: int | None = None
    gradient_calls: int = 0
    reward: float | None = None
    area: float | None
    seconds: float | None = None
    patches: list[Json] = Field(default_factory=list)
    dictionary: str | None = None
    precision: str = "float32"
    white_box: bool = False
    surrogates: list[str] = Field(default_factory=list)
    adversarial: str | None = None
    clean: str | None = None
    image_sha256: str | None = None
    error: str | None = None
    source_status: Status | None = None

    @property
    def is_error(self) -> bool:
        return self.status == "error"

    @property
    def is_success(self) -> bool:
        return self.status == "success"

    @property
    def is_attacked(self) -> bool:
        """Whether an attack ran to its end."""
        return self.status in ("success", "failure")


def read_records(directory: Path) -> list[Record]:
    """Return the run's records. A last line that a crash truncated is ignored."""
    path = directory / RESULTS_FILE
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    records = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records.append(Record(**json.loads(line)))
        except (TypeError, ValueError) as error:
            if line_number < len(lines):
                raise InputError(f"{path} is damaged at line {line_number}: {error}") from error
    return records


def _encode_record(record: Record) -> bytes:
    return json.dumps(record.model_dump(exclude_unset=True)).encode() + b"\n"


def drop_retried_errors(directory: Path, image_names: Collection[str]) -> list[Record]:
    """Delete a truncated last line and the errors of `image_names`. Return the other records."""
    records = [
        record
        for record in read_records(directory)
        if not (record.is_error and record.image in image_names)
    ]
    with open_atomic(directory / RESULTS_FILE) as file:
        file.writelines(map(_encode_record, records))
    return records


def append_record(directory: Path, record: Record, files: dict[str, bytes]) -> None:
    """Write `files` and then `record`, so that a record never names a missing file."""
    write_files(directory, files)
    with (directory / RESULTS_FILE).open("ab") as file:
        file.write(_encode_record(record))
        file.flush()
        os.fsync(file.fileno())

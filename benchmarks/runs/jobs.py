"""A task with the key that names its record, and the record and files that its attack produces."""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from PIL import Image

from patch_env.agents.result import Result
from patch_env.benchmarks.runs.records import Record
from patch_env.errors import format_error
from patch_env.identity.hashes import hash_file
from patch_env.inputs.classes import ClassLike
from patch_env.inputs.files import Json
from patch_env.inputs.tasks import Task

_UNMEASURED_FIELDS = (
    "label",
    "target",
    "queries",
    "first_success",
    "area",
    "seconds",
    "adversarial",
)


@dataclass(frozen=True)
class JobOutput:
    """A record, and the content of the files that it names, by path in the run's directory."""

    record: Record
    files: dict[str, bytes] = field(default_factory=dict)


def encode_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()


@dataclass(frozen=True)
class Job:
    """A task whose image is a file.

    Attributes:
        key: names its record and its files. It changes with the image's content.
        sha256: of the image file.
    """

    task: Task
    key: str
    sha256: str

    def create_output(self, outcome: Result | BaseException) -> JobOutput:
        """Convert an attack's result, or the exception that ended it, for storage."""
        task_fields: Json = {"task": self.key, "image": self.task.name, "image_sha256": self.sha256}
        if isinstance(outcome, BaseException):
            unmeasured: Json = dict.fromkeys(_UNMEASURED_FIELDS)
            message = format_error(outcome)
            return JobOutput(Record(**task_fields, **unmeasured, status="error", error=message))
        adversarial_path = f"images/{self.key}.png"
        clean_path = f"images/{self.key}-clean.png"
        record = Record(
            **task_fields, **outcome.record(), adversarial=adversarial_path, clean=clean_path
        )
        files = {
            adversarial_path: encode_png(outcome.image),
            clean_path: encode_png(outcome.clean),
        }
        return JobOutput(record, files)


def compute_job_key(
    name: str,
    label: ClassLike | None,
    target: ClassLike | None,
    occurrence: int,
    sha256: str,
    path: PurePath | None = None,
) -> str:
    """Return a job's key: the file's stem and a hash. Stored runs depend on this formula.

    Args:
        target: None if the run is untargeted.
        occurrence: which of the tasks with this name, label and target it is, from 1.
        path: the image file, if its stem may be spelled differently from that of `name`.
    """
    digest = hashlib.sha256(f"{(name, label, target)!r} {occurrence} {sha256}".encode()).hexdigest()
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", (path or PurePath(name)).stem)[:40]
    return f"{stem}-{digest[:10]}"


def create_jobs(tasks: Sequence[Task], targeted: bool) -> list[Job]:
    """Return a job for each task. It reads every image file."""
    jobs = []
    occurrences = Counter[str]()
    for task in tasks:
        target = task.target if targeted else None
        row = repr((task.name, task.label, target))
        occurrences[row] += 1
        sha256 = hash_file(task.path)
        key = compute_job_key(task.name, task.label, target, occurrences[row], sha256, task.path)
        jobs.append(Job(task, key, sha256))
    return jobs

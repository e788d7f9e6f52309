"""Start a run in a directory, or resume the one there if it is the same experiment."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from itertools import tee
from pathlib import Path

from patch_env.benchmarks.runs.directory import Run, has_results
from patch_env.benchmarks.runs.records import RESULTS_FILE
from patch_env.benchmarks.runs.run_settings import RunSettings, write_run_settings
from patch_env.errors import InputError
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.identity.probe import (
    StoredResult,
    create_fixed_images,
    create_probe,
    prepare_readable_images,
)
from patch_env.inputs.classes import IMAGENET
from patch_env.inputs.files import Json, lock_directory, parse_settings
from patch_env.inputs.images import ImageLike
from patch_env.inputs.tasks import Task
from patch_env.victims.victim import Victim

_LIBRARIES = ("patchattack-gym", "torch", "timm", "numpy", "pillow", "gymnasium")

_UNCOMPARED_FIELDS = {"defaults", "probe", "device", "versions", "outdated"}


def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def select_comparable_values(settings: RunSettings, stored: RunSettings) -> Json:
    """Return the values of `settings` that can be compared with those of `stored`."""
    # An older format did not store every field.
    unknown_fields = RunSettings.model_fields.keys() - stored.model_fields_set
    unknown_fields.discard("stall_queries")  # No run that lacks it had one.
    values = settings.model_dump(exclude=_UNCOMPARED_FIELDS | unknown_fields)
    if stored.classes is not None:  # That identity covers the names, and ignores their spelling.
        values.pop("class_names", None)
    # An agent's settings are compared by value, whether they were explicit or defaults.
    values["agent"], _ = parse_settings(settings.agent)
    for name in settings.defaults.agent_settings.keys() - stored.agent_settings.keys():
        values.get("agent_settings", {}).pop(name, None)
    # A path that did not exist when the run began is one that the agent writes to.
    for name in settings.agent_files.keys() - stored.agent_files.keys():
        values.get("agent_files", {}).pop(name, None)
    return values


def iterate_stored_results(run: Run) -> Iterator[StoredResult]:
    for record in run.records:
        adversarial_path = run.find_image(record.adversarial)
        if adversarial_path and record.prediction is not None:
            yield StoredResult(
                record.image, adversarial_path, record.prediction, record.probability
            )
        clean_path = run.find_image(record.clean)
        if clean_path and record.clean_prediction is not None:
            yield StoredResult(record.image, clean_path, record.clean_prediction)


def _require_same_preprocessing(run: Run, victim: Victim, tasks: Mapping[str, Task]) -> None:
    """Format 1 does not store the preprocessing, so compare the pixels of one task."""
    for record in run.records:
        if record.task in tasks and (clean_path := run.find_image(record.clean)):
            if victim.prepare(tasks[record.task].image).equal(victim.prepare(clean_path)):
                return
            raise InputError(
                f"cannot resume {run.directory}: victim {victim.name} now resizes and crops "
                f"{record.image} differently. Pass a new --out directory"
            )


def _describe_classes(victim: Victim, images: Iterable[ImageLike]) -> Json:
    """Return the class fields of `RunSettings`. `images` give the input size for a probe."""
    first_pixels = next(prepare_readable_images(victim, images), None)
    if first_pixels is None:
        return {}
    # Not on the task's own image: if the victim rejects that, only its task may fail.
    _, height, width = first_pixels.shape
    classes = victim.resolve_classes(create_fixed_images((height, width)))
    has_own_names = classes.identity not in (IMAGENET, f"{classes.count} unnamed")
    names = list(classes.names) if has_own_names else None
    return {"class_count": classes.count, "class_names": names}


def _start_run(
    directory: Path, settings: RunSettings, victim: Victim, images: Iterable[ImageLike]
) -> None:
    settings = settings.replace(
        probe=create_probe(victim, images),
        device=str(victim.device),
        versions=get_library_versions(),
    )
    write_run_settings(directory, settings)
    (directory / RESULTS_FILE).unlink(missing_ok=True)


@contextmanager
def open_run_directory(
    directory: Path,
    settings: RunSettings,
    victim: Victim,
    images: Iterable[ImageLike],
    tasks: Mapping[str, Task] | None = None,
) -> Iterator[None]:
    """Lock `directory` and write `run.json`, or raise `InputError` if it holds another experiment.

    Args:
        images: the run's clean images, of which the first few identify the victim.
        tasks: by their jobs' keys.
    """
    class_images, probe_images = tee(images)
    with lock_directory(directory):
        settings = settings.replace(**_describe_classes(victim, class_images))
        if has_results(directory):
            run = Run.read(directory, directory.name)
            stored = run.settings
            if stored.outdated:
                raise InputError(
                    f"cannot resume {directory}: {stored.outdated}. Pass a new --out directory"
                )
            require_same_experiment(
                directory,
                select_comparable_values(stored, stored),
                select_comparable_values(settings, stored),
                VictimCheck(victim, stored.probe, probe_images, iterate_stored_results(run)),
            )
            _require_same_preprocessing(run, victim, tasks or {})
        else:
            _start_run(directory, settings, victim, probe_images)
        yield

"""`export`: the attacked images of runs as class directories, for adversarial training."""

import json
from collections.abc import Sequence
from pathlib import Path

from patch_env.benchmarks.runs.directory import Run
from patch_env.errors import InputError, require_count
from patch_env.inputs.class_files import MAX_CLASS_COUNT, ClassesLike, read_classes
from patch_env.inputs.classes import IMAGENET, Classes, get_imagenet_classes
from patch_env.inputs.files import write_files
from patch_env.inputs.images import list_image_files

CLASS_NAMES_FILE = "classes.json"


def _read_stored_classes(run: Run) -> Classes | None:
    """Return the classes of `run`'s victim, or None if the run stores not even their number."""
    settings = run.settings
    if settings.class_names:
        return Classes(len(settings.class_names), settings.class_names)
    if settings.classes == IMAGENET:
        return get_imagenet_classes()
    # Older runs have only the classes' identity, which starts with their number.
    count = settings.class_count or (settings.classes and int(settings.classes.split()[0]))
    return (
        Classes(require_count("the number of classes", count, MAX_CLASS_COUNT)) if count else None
    )


def _resolve_classes(runs: Sequence[Run], declared_classes: ClassesLike | None) -> Classes:
    """Return the classes that all `runs` share, with their names if any source has them."""
    candidates = [_read_stored_classes(run) for run in runs]
    if declared_classes is not None:
        candidates.insert(0, read_classes(declared_classes))
    known_classes = [classes for classes in candidates if classes is not None]
    if not known_classes:
        raise InputError(
            f"{runs[0].directory} does not store its victim's number of classes. Pass --classes"
        )
    named_classes = [classes for classes in known_classes if classes.names]
    distinct_values = (
        {classes.count for classes in known_classes},
        {classes.identity for classes in named_classes},
        {run.settings.classes for run in runs} - {None},
    )
    if any(len(values) > 1 for values in distinct_values):
        sources = "the runs' victims" if declared_classes is None else "--classes and the runs"
        raise InputError(f"{sources} have different classes; export each victim separately")
    return (named_classes or known_classes)[0]


def export_images(
    runs: Sequence[Run],
    output_directory: Path,
    successes_only: bool,
    declared_classes: ClassesLike | None = None,
) -> int:
    """Write `<label>/<name>.png` and the class names, and return the number of images.

    Every class gets a directory, with a zero-padded name: loaders number them in sorted order.
    """
    classes = _resolve_classes(runs, declared_classes)
    width = len(str(classes.count - 1))
    class_directories = [
        output_directory / classes.format_index(index, width) for index in range(classes.count)
    ]
    source_paths = {}
    for run_index, run in enumerate(runs):
        for record in run.attacked_records:
            source_path = run.find_image(record.adversarial)
            if source_path is None:
                raise InputError(f"{run.directory} lacks the adversarial image of {record.image}")
            label = require_count(
                f"the label of {record.image}", record.label, classes.count - 1, 0
            )
            if record.is_success or not successes_only:
                name = f"{run_index}-{source_path.name}"
                source_paths[class_directories[label] / name] = source_path
    if other_paths := set(list_image_files(output_directory)) - set(source_paths):
        raise InputError(
            f"--out {output_directory} holds other images, such as {min(other_paths)}. "
            "Pass a new --out directory"
        )

    for directory in class_directories:
        directory.mkdir(parents=True, exist_ok=True)
    for path, source_path in source_paths.items():
        write_files(path.parent, {path.name: source_path.read_bytes()})
    if classes.names:
        names_json = json.dumps(list(classes.names), indent=2) + "\n"
        write_files(output_directory, {CLASS_NAMES_FILE: names_json.encode()})
    return len(source_paths)

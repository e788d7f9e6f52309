"""Records what a dictionary is built from, so that a resumed build cannot mix two experiments."""

from collections.abc import Sequence
from pathlib import Path

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.identity.probe import Probe, create_probe
from patch_env.inputs.files import read_config, write_config
from patch_env.inputs.images import get_sample_image_path, list_image_files
from patch_env.spaces.manifest import MANIFEST_FILE, Manifest, read_manifest, write_manifest
from patch_env.victims.victim import Victim

SOURCES_FILE = "sources.json"
CLASS_INPUTS_FILE = "inputs.json"
"""One in each class's directory, so that several processes can build different classes."""

FORMAT = 1


class SourceRecord(Config):
    """The weight hash and the probe of each source model, in the builder's order."""

    weights_sha256: list[str | None]
    probes: list[Probe | None]


class ClassInputs(Config):
    """The hash of the files that one class's textures are built from."""

    inputs_sha256: str


def record_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` to a new dictionary, or raise `InputError` if the stored one differs."""
    # Listed first: another process may write a manifest, and then textures, at any time.
    has_images = bool(list_image_files(directory))
    if (directory / MANIFEST_FILE).exists():
        require_same_experiment(directory, read_manifest(directory), manifest)
    elif has_images:
        raise InputError(f"{directory} holds other images; pass a new --out directory")
    else:
        write_manifest(directory, manifest)


def record_sources(directory: Path, sources: Sequence[Victim]) -> None:
    """Store the weight hashes and probes of `sources`, or raise if the stored ones differ."""
    path = directory / SOURCES_FILE
    images = [get_sample_image_path()]
    hashes = [source.describe()["weights_sha256"] for source in sources]
    if path.exists():
        stored = read_config(path, SourceRecord, FORMAT)
        # Lists of different lengths are reported as different hashes.
        pairs = zip(sources, stored.probes, strict=False)
        checks = [VictimCheck(source, probe, images) for source, probe in pairs]
        require_same_experiment(directory, stored, stored.replace(weights_sha256=hashes), *checks)
    elif sources:
        probes = [create_probe(source, images) for source in sources]
        write_config(path, FORMAT, SourceRecord(weights_sha256=hashes, probes=probes))


def record_class_inputs(class_directory: Path, inputs_sha256: str) -> None:
    """Store the hash of a class's input files, or raise if it has textures from other files."""
    path = class_directory / CLASS_INPUTS_FILE
    requested = ClassInputs(inputs_sha256=inputs_sha256)
    if path.exists() and list_image_files(class_directory):
        require_same_experiment(class_directory, read_config(path, ClassInputs, FORMAT), requested)
    else:
        write_config(path, FORMAT, requested)

"""Whether stored results and a new request belong to the same experiment."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.identity.probe import Probe, StoredResult, find_probe_mismatch, find_result_mismatch
from patch_env.inputs.images import ImageLike
from patch_env.victims.victim import Victim

Description = Config | Mapping[str, object]
"""Every setting and content hash that determines an experiment's results, as JSON values."""

MAX_REPORTED_DIFFERENCES = 4

# These settings are stored as their command-line options take them, so a message can quote them.
_OPTION_NAMES = {"budget", "feedback", "pool_seed", "precision", "preset", "seed", "texture_class"}


class VictimCheck(NamedTuple):
    """A victim, and the outputs that were stored when the experiment began.

    Attributes:
        images: the experiment's own, in the order that `create_probe` received them.
    """

    victim: Victim
    probe: Probe | None
    images: Iterable[ImageLike] = ()
    results: Iterable[StoredResult] = ()


class _Difference(NamedTuple):
    name: str
    stored: object
    requested: object


def _iterate_differences(stored: object, requested: object, name: str) -> Iterator[_Difference]:
    """Yield the JSON values that differ, under dotted names. A missing key equals None."""
    if isinstance(stored, dict) and isinstance(requested, dict):
        for key in requested | stored:
            child_name = f"{name}.{key}" if name else key
            yield from _iterate_differences(stored.get(key), requested.get(key), child_name)
    elif json.dumps(stored) != json.dumps(requested) and stored != requested:  # NaN equals NaN.
        yield _Difference(name, stored, requested)


def _find_differences(stored: Description, requested: Description) -> list[_Difference]:
    stored_values, requested_values = (
        json.loads(json.dumps(description, default=_convert_to_dict))
        for description in (stored, requested)
    )
    return list(_iterate_differences(stored_values, requested_values, ""))


def _convert_to_dict(description: Description) -> dict[str, object]:
    return description.model_dump() if isinstance(description, Config) else dict(description)


def format_differences(stored: Description, requested: Description) -> str:
    """Return "stored seed=0, requested seed=1" for the first differences, or an empty string."""
    return "; ".join(
        f"stored {name}={stored_value!r:.100}, requested {name}={requested_value!r:.100}"
        for name, stored_value, requested_value in _find_differences(stored, requested)[
            :MAX_REPORTED_DIFFERENCES
        ]
    )


def find_mismatch(
    stored: Description, requested: Description, *victim_checks: VictimCheck
) -> str | None:
    """Describe how the requested experiment differs from the stored one, or return None."""
    if differences := format_differences(stored, requested):
        return differences
    for victim, probe, images, results in victim_checks:
        mismatch = find_probe_mismatch(victim, probe, images) if probe else None
        if mismatch := mismatch or find_result_mismatch(victim, results):
            return f"victim {victim.name} {mismatch}"
    return None


def _format_remedy(differences: list[_Difference]) -> str:
    options = [
        f"--{name.replace('_', '-')} {stored_value}"
        for name, stored_value, _ in differences
        if name in _OPTION_NAMES and stored_value is not None
    ]
    if options and len(options) == len(differences):
        return f"Pass {' '.join(options)} or a new --out directory"
    return "Pass a new --out directory"


def require_same_experiment(
    directory: Path, stored: Description, requested: Description, *victim_checks: VictimCheck
) -> None:
    """Raise `InputError` unless `directory` was begun with these settings and victims."""
    if mismatch := find_mismatch(stored, requested, *victim_checks):
        remedy = _format_remedy(_find_differences(stored, requested))
        raise InputError(f"cannot resume {directory}: {mismatch}. {remedy}")

"""Sweeps: a TOML file whose lists expand into one run for each combination of values."""

import hashlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from patch_env.agents.catalogue import get_default_preset, resolve_agent
from patch_env.agents.presets import find_preset
from patch_env.agents.settings import (
    FILE_SETTINGS,
    TEXTURE_SETTINGS,
    AttackSettings,
    expand_standard,
    get_value_type,
)
from patch_env.config import Config
from patch_env.errors import InputError, require_count
from patch_env.inputs.files import Json, read_text
from patch_env.spaces.shipped import SHIPPED_DICTIONARY_TYPES
from patch_env.victims.loading import is_model_file

SUITE_DIRECTORY = Path(__file__).parents[1] / "suites"
MAX_RUNS = 10_000

_KEYS = [name for name in AttackSettings.model_fields if name != "device"]
_INDEX_KEYS = ("texture_class", "classes")
"""The text settings that also take an integer."""

_NAME_KEYS = ("victim", "defence", "preset", "agent", "seed")


class Sweep(Config):
    """The runs' settings by the names of their subdirectories, and how many tasks to sample."""

    runs: dict[str, AttackSettings]
    sample: int | None = None


def format_directory_name(values: Mapping[str, object]) -> str:
    """Return a readable name that differs between runs. Stored sweeps depend on this formula.

    Args:
        values: the explicit settings, unvalidated: the hash covers their names and their types.
    """
    words = [
        re.sub(r"\W+", "_", str(values[key])).strip("_") for key in _NAME_KEYS if key in values
    ]
    hashed_items = sorted((key, value) for key, value in values.items() if key != "device")
    digest = hashlib.sha256(repr(hashed_items).encode()).hexdigest()
    return "-".join([*(word[:40] for word in words), digest[:6]])


def uses_textures(values: Json) -> bool:
    """Whether a run with these settings reads a dictionary. It validates the preset and agent."""
    settings = AttackSettings(**values)
    preset = find_preset(settings.preset or get_default_preset(settings.agent), settings.targeted)
    return resolve_agent(settings.agent, preset).uses_textures(preset)


def _resolve_path(directory: Path, key: str, value: object) -> object:
    """Return `value`, relative to the sweep's `directory` if it is a path."""
    if not value or not isinstance(value, str):
        return value
    if key == "dictionary":
        is_path = value not in SHIPPED_DICTIONARY_TYPES or (directory / value).is_dir()
    else:
        is_path = key in FILE_SETTINGS or (key == "victim" and is_model_file(value))
    return str(directory / Path(value).expanduser()) if is_path else value


def _read_choices(path: Path, key: str, value: object) -> list[object]:
    """Return the values that `key` takes across the runs of one block."""
    if key not in _KEYS:
        raise InputError(f"sweep {path} has the key {key!r}; expected {', '.join(_KEYS)}")
    choices = value if isinstance(value, list) else [value]
    value_type = get_value_type(key)
    if value_type is list and choices:  # Only a list of lists is several values.
        choices = choices if isinstance(choices[0], list) else [choices]
        return [" ".join(map(str, item)) if isinstance(item, list) else item for item in choices]
    allowed_types = (
        (value_type, int) if value_type is float or key in _INDEX_KEYS else (value_type,)
    )
    if not choices or any(type(choice) not in allowed_types for choice in choices):
        raise InputError(
            f"sweep {path}: {key} must be of type {value_type.__name__}, or a list; got {value!r}"
        )
    return [_resolve_path(path.parent, key, choice) for choice in choices]


def _expand_block(path: Path, block: Json, overrides: Json) -> Iterator[Json]:
    """Yield the explicit settings for each combination of the block's values."""
    choices = {key: _read_choices(path, key, value) for key, value in block.items()}
    for combination in product(*choices.values()):
        file_values = dict(zip(choices, combination, strict=True))
        if file_values.get("standard") == "":
            del file_values["standard"]
        merged = expand_standard(file_values) | expand_standard(overrides)
        values = {key: value for key, value in merged.items() if value != ""}
        if not uses_textures(values):
            values = {key: value for key, value in values.items() if key not in TEXTURE_SETTINGS}
        yield values


def _find_sweep_file(name: str) -> Path:
    suites = {path.stem: path for path in sorted(SUITE_DIRECTORY.glob("*.toml"))}
    path = suites.get(name, Path(name).expanduser())
    if not path.is_file():
        raise InputError(f"sweep must be a TOML file or one of {', '.join(suites)}; got {name!r}")
    return path


def _convert_override(key: str, value: object) -> object:
    """Return `value` in a form whose text, which names a run's directory, never changes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_convert_override(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _convert_override(key, item) for name, item in value.items()}
    if isinstance(value, str | int | float) or key == "device":
        return value
    raise InputError(
        f"with a sweep, {key} must be a name, a path, a number or module:name, since it names "
        f"the runs' directories; got a {type(value).__name__}"
    )


def read_sweep(name: str, overrides: Json) -> Sweep:
    """Read a shipped suite or a TOML file, and validate every run before the first one starts.

    Args:
        overrides: settings that replace the file's in every run.
    """
    path = _find_sweep_file(name)
    overrides = {key: _convert_override(key, value) for key, value in overrides.items()}
    try:
        common_values = tomllib.loads("\n".join(read_text(path).splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"sweep {path} is not valid TOML: {error}") from error
    if not common_values:
        raise InputError(f"sweep {path} is empty")
    sample = common_values.pop("sample", None)
    blocks = common_values.pop("runs", [{}])
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise InputError(f"sweep {path}: start each block of runs with [[runs]]")
    runs: dict[str, Json] = {}
    for block in blocks:
        for values in _expand_block(path, common_values | block, overrides):
            runs[format_directory_name(values)] = values
            if len(runs) > MAX_RUNS:
                raise InputError(f"sweep {path} must have at most {MAX_RUNS:,} runs")
    # Sorted by victim, so that each is loaded once.
    names = sorted(
        runs, key=lambda key: [str(runs[key].get(setting, "")) for setting in ("victim", "defence")]
    )
    return Sweep(
        runs={name: AttackSettings(**runs[name]) for name in names},
        sample=None if sample is None else require_count("sample", sample),
    )

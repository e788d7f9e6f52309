"""Hashes of the code and the files that an agent or a preset depends on."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from patch_env.agents.catalogue import AGENTS, Agent, get_signature
from patch_env.agents.presets import Preset
from patch_env.agents.strategy import Strategy
from patch_env.identity.hashes import hash_path
from patch_env.inputs.files import parse_settings

_POLICY_FILES = ("policy.json", "policy.safetensors")


def _hash_user_modules(module_names: Iterable[str]) -> str | None:
    """Return a hash of the source files of those modules that are outside this package."""
    user_names = sorted(name for name in set(module_names) if name.split(".")[0] != "patch_env")
    file_names = (getattr(sys.modules.get(name), "__file__", None) for name in user_names)
    paths = [Path(file_name) for file_name in file_names if file_name]
    if not all(map(Path.is_file, paths)):
        return None
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def hash_agent_code(agent: Agent) -> str | None:
    """Return a hash of the modules that define a user's strategy, or None for a built-in one."""
    if agent.name in AGENTS:
        return None
    strategy_type = type(agent.source) if isinstance(agent.source, Strategy) else agent.source
    named_module, _, _ = agent.name.partition(":")
    return _hash_user_modules([named_module, *(base.__module__ for base in strategy_type.__mro__)])


def hash_preset_code(preset: Preset) -> str | None:
    """Return a hash of the modules that define a user's patch space, or None for a built-in one."""
    module_names = [preset.env.__module__, preset.env.space_type.__module__]
    if all(name.startswith("patch_env.") for name in module_names):
        return None
    return _hash_user_modules(module_names)


def _hash_existing_paths(values: Mapping[str, object]) -> dict[str, str]:
    """Return a content hash for each value, nested ones too, that names a file or a directory."""
    hashes: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            hashes |= _hash_existing_paths({f"{name}.{key}": item for key, item in items})
        # Neither an empty string nor a separator such as "/" is meant as a path.
        elif isinstance(value, str | os.PathLike) and str(value).strip("/\\"):
            path = os.path.expanduser(value)  # noqa: PTH111 (`Path`'s raises for an unknown user.)
            if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113
                hashes[name] = hash_path(Path(path))
    return hashes


def hash_agent_files(agent: Agent) -> dict[str, str]:
    """Return the content hash of the file or directory behind each of the agent's settings."""
    if isinstance(agent.source, Strategy):
        return _hash_existing_paths(vars(agent.source))
    parameters = get_signature(agent.source).parameters
    if agent.name not in AGENTS:
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        return _hash_existing_paths(defaults | agent.settings)
    # A built-in agent declares its paths, so that `step=all` is not taken for a directory.
    paths: dict[str, object] = {}
    for name, value in agent.explicit_settings.items():
        if name in parameters and "Path" in str(parameters[name].annotation):
            directory = Path(str(value)).expanduser()
            policy_paths = {file_name: directory / file_name for file_name in _POLICY_FILES}
            # A policy's checkpoint and logs do not affect an attack, and may be deleted.
            is_policy = all(map(Path.is_file, policy_paths.values()))
            paths[name] = policy_paths if is_policy else directory
    return _hash_existing_paths(paths)


def hash_preset_files(preset: Preset) -> dict[str, str]:
    """Return the content hash of the file or directory behind each of the preset's arguments."""
    _, explicit_arguments = parse_settings(preset.name)
    return _hash_existing_paths(explicit_arguments)

"""A results directory of `table bench`: each agent's regrets, to which later runs add."""

import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from patch_env.config import Config
from patch_env.episodes.config import DEFAULT_MAX_QUERIES
from patch_env.errors import InputError
from patch_env.identity.check import require_same_experiment
from patch_env.inputs.files import Json, read_config, write_config, write_files

FORMAT_VERSION = 1
SETTINGS_FILE = "bench.json"
AGENTS_DIRECTORY = "agents"


class BenchSettings(Config):
    """What all agents in one directory must have in common."""

    victims: list[str]
    tasks: PositiveInt
    table_sha256: str
    seeds: PositiveInt


class AgentDescription(Config):
    """`agents/<name>.json`. `provenance` is what `Strategy.provenance` returned."""

    name: str
    agent: str
    settings: Json
    provenance: Json
    versions: dict[str, str]


@dataclass(frozen=True)
class AgentResults:
    """`regrets` is float32 [tasks, seeds, queries]: the regret after each query."""

    description: AgentDescription
    regrets: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """[tasks, seeds]: each episode's mean regret over its queries."""
        return self.regrets.mean(2, dtype=np.float64)


def open_results_directory(directory: Path, settings: BenchSettings) -> None:
    """Start a results directory, or raise unless the existing one has `settings`."""
    path = directory / SETTINGS_FILE
    if path.exists():
        stored = read_config(path, BenchSettings, FORMAT_VERSION)
        require_same_experiment(directory, stored, settings)
    else:
        write_config(path, FORMAT_VERSION, settings)


def _create_file_stem(agent: str) -> str:
    """Return a portable name that differs between agents, on any file system."""
    if re.fullmatch(r"[a-z_0-9]{1,40}", agent):
        return agent
    checksum = hashlib.sha256(ascii(agent).encode()).hexdigest()
    return f"{re.sub(r'[^a-z_0-9]+', '-', agent.lower())[:40]}-{checksum[:8]}"


def write_agent_results(directory: Path, results: AgentResults) -> None:
    """Store one agent's results, in place of any earlier ones under its name."""
    stem = _create_file_stem(results.description.name)
    content = io.BytesIO()
    np.savez_compressed(content, regrets=results.regrets)
    write_files(directory / AGENTS_DIRECTORY, {f"{stem}.npz": content.getvalue()})
    write_config(directory / AGENTS_DIRECTORY / f"{stem}.json", FORMAT_VERSION, results.description)


def _read_regrets(path: Path, settings: BenchSettings) -> np.ndarray:
    try:
        with np.load(path) as archive:
            return archive["regrets"].reshape(settings.tasks, settings.seeds, DEFAULT_MAX_QUERIES)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is missing or damaged: {error!r}") from error


def read_results(directory: Path, settings: BenchSettings) -> list[AgentResults]:
    """Return every agent's results, from the lowest regret to the highest."""
    results = [
        AgentResults(
            read_config(path, AgentDescription, FORMAT_VERSION),
            _read_regrets(path.with_suffix(".npz"), settings),
        )
        for path in sorted((directory / AGENTS_DIRECTORY).glob("[!.]*.json"))
    ]
    return sorted(results, key=lambda result: result.scores.mean())

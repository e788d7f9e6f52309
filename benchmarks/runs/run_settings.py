"""`run.json`: the experiment that a run's directory holds."""

from pathlib import Path

from pydantic import Field

from patch_env.agents.description import (
    DefendedVictimName,
    ExperimentDefaults,
    ExperimentDescription,
)
from patch_env.agents.experiment import Experiment
from patch_env.benchmarks.runs.migration import migrate_format_1, migrate_format_2
from patch_env.identity.probe import Probe
from patch_env.inputs.files import Json, read_config, write_config

FORMAT = 3
SETTINGS_FILE = "run.json"


class Origin(DefendedVictimName):
    """The attack that produced a replay's images."""

    weights_sha256: str | None = None
    architecture: str | None = None
    agent_settings: Json | None = None
    budget: int | None = None


class RunSettings(ExperimentDescription):
    """The content of `run.json`. Fields that an older format lacks are left unset.

    Attributes:
        origin: set for a replay.
        class_names: None for ImageNet's classes, and for unnamed ones.
        versions: of the libraries, by package name.
        outdated: why a run of an older format cannot be resumed.
        pooled_seeds: the seeds of the runs that `pool_runs` merged. It is never stored.
    """

    origin: Origin | None = None
    defaults: ExperimentDefaults = Field(default_factory=ExperimentDefaults)
    class_count: int | None = None
    class_names: list[str] | None = None
    probe: Probe | None = None
    device: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    outdated: str | None = None
    pooled_seeds: tuple[int, ...] = Field(default=(), exclude=True)

    @classmethod
    def from_experiment(cls, experiment: Experiment) -> RunSettings:
        return cls(**dict(experiment.describe()), defaults=experiment.defaults)

    @property
    def seed_label(self) -> str:
        """The seed, or a pooled run's seeds between spaces."""
        return " ".join(map(str, self.pooled_seeds or [self.seed]))


def read_run_settings(directory: Path) -> RunSettings:
    path = directory / SETTINGS_FILE
    return read_config(path, RunSettings, FORMAT, migrate_format_1, migrate_format_2)


def write_run_settings(directory: Path, settings: RunSettings) -> None:
    write_config(directory / SETTINGS_FILE, FORMAT, settings)

"""The victims of an evaluation, with their names in its table and their directories."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

from patch_env.agents.experiment import load_victim
from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs.evaluation_directory import get_victim_directory
from patch_env.benchmarks.runs.run_settings import SETTINGS_FILE, read_run_settings
from patch_env.defences.catalogue import HARDENED, DefenceLike, split_defences
from patch_env.inputs.files import PathLike
from patch_env.victims.lookup import VictimLike
from patch_env.victims.victim import Victim

NONE = "none"
"""In place of a defence, or of a checkpoint for the victim's own weights."""


def combine_settings(
    shared_settings: AttackSettings,
    victims: Sequence[VictimLike],
    checkpoints: Sequence[PathLike | None],
    defences: Sequence[DefenceLike],
) -> Iterator[AttackSettings]:
    """Yield the settings of each victim, with each checkpoint, behind each defence."""
    for victim, checkpoint, defence in product(victims, checkpoints, defences):
        settings = shared_settings.replace(
            victim=victim, checkpoint=checkpoint, defence=None if defence == NONE else defence
        )
        if checkpoint == NONE or (checkpoint is None and len(checkpoints) > 1):
            settings = settings.replace(checkpoint=None, checkpoint_key=None)
        yield settings


def _is_stored_without_checkpoint_name(directory: Path, victim: Victim) -> bool:
    """Whether an earlier release evaluated this checkpoint, under the victim's name alone."""
    weights_sha256 = victim.describe()["weights_sha256"]
    for victim_directory in directory.glob("*/"):
        for path in victim_directory.glob(f"*/textures/{SETTINGS_FILE}"):
            stored = read_run_settings(path.parent)
            if (
                "checkpoint" in stored.victim_arguments
                and stored.weights_sha256 == weights_sha256
                and victim_directory == get_victim_directory(directory, stored.victim_name)
            ):
                return True
    return False


@dataclass(frozen=True)
class EvaluatedVictim:
    """A loaded victim, and the settings from which a worker loads the same one.

    Attributes:
        checkpoint_name: sets it apart from the same model with other weights.
    """

    victim: Victim
    settings: AttackSettings
    evaluation_directory: Path
    checkpoint_name: str | None = None

    @classmethod
    def load(cls, settings: AttackSettings, evaluation_directory: Path) -> Self:
        victim = load_victim(settings)
        if settings.checkpoint is None or _is_stored_without_checkpoint_name(
            evaluation_directory, victim
        ):
            return cls(victim, settings, evaluation_directory)
        return cls(victim, settings, evaluation_directory, Path(settings.checkpoint).as_posix())

    @property
    def directory(self) -> Path:
        return get_victim_directory(
            self.evaluation_directory, self.victim.name, self.checkpoint_name
        )

    @property
    def row_names(self) -> tuple[str, str]:
        """The victim and the defence as the table names them."""
        victim = self.victim
        settings = self.settings
        is_named = isinstance(settings.victim, str | os.PathLike)
        victim_name = str(settings.victim) if is_named else victim.base_name
        if self.checkpoint_name is not None:
            victim_name += f" ({self.checkpoint_name})"
        if isinstance(settings.defence, str):
            return victim_name, settings.defence
        hardened_names = [victim.base_name] if self.is_replaced_by_defence else []
        return victim_name, "+".join([*victim.defence_names, *hardened_names]) or NONE

    @property
    def is_replaced_by_defence(self) -> bool:
        """Whether a defence that is a model of its own has taken the place of the victim."""
        return any(spec in HARDENED for spec in self._list_named_defences())

    def _list_named_defences(self) -> list[str]:
        return [spec for spec in split_defences(self.settings.defence) if isinstance(spec, str)]

    def remove_defences(self) -> Self:
        """Return the model without filters or a wrapper. A hardened model stays."""
        specs = [spec for spec in self._list_named_defences() if spec in HARDENED]
        settings = self.settings.replace(defence=specs or None)
        return replace(self, victim=self.victim.undefended, settings=settings)

    def get_transfer_source(self) -> Self | None:
        """Return the victim whose patches are replayed against this one, if it is defended."""
        if self.victim.defence is None:
            return self.remove_defences() if self.victim.filters else None
        inner_specs = list(split_defences(self.settings.defence))[1:]
        settings = self.settings.replace(defence=inner_specs or None)
        return replace(self, victim=self.victim.inner, settings=settings)

"""`cascade.json`: the settings of one victim's stages, and which stages are outdated."""

from collections.abc import Sequence
from pathlib import Path

from patch_env.agents.settings import AttackSettings
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.resuming import iterate_stored_results
from patch_env.benchmarks.runs.stage_plan import DEFAULT_BUDGET
from patch_env.benchmarks.runs.stages import get_attack_name, read_stages
from patch_env.config import Config
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.inputs.files import read_config, write_config
from patch_env.victims.victim import Victim

_CASCADE_FILE = "cascade.json"
_FORMAT = 1


class _CascadeSettings(Config):
    """The options of `evaluate`, from which each stage's own settings derive."""

    budget: int
    feedback: str
    targeted: bool


class _StoredCascade(Config):
    """The content of `cascade.json`.

    Attributes:
        outdated_stages: the paths, in the victim's directory, of the stages that are older than
            this file. `ATTACK_VERSION` 1 made them.
    """

    settings: _CascadeSettings
    outdated_stages: tuple[str, ...]


def _get_relative_path(stage: Run) -> str:
    return "/".join(stage.directory.parts[-2:])


def _require_same_threat_model(
    stages: Sequence[Run], victim: Victim, requested: _CascadeSettings
) -> None:
    """A success of an outdated stage still counts, if it holds for this victim and feedback."""
    for stage in stages:
        stored = requested.replace(targeted=stage.settings.targeted)
        if get_attack_name(stage) == "textures":
            stored = stored.replace(feedback=stage.settings.feedback)
        check = VictimCheck(victim, None, results=iterate_stored_results(stage))
        require_same_experiment(stage.directory, stored, requested, check)


def open_cascade(directory: Path, victim: Victim, settings: AttackSettings) -> list[Run]:
    """Return the outdated stages in a victim's `directory`, which the caller has locked.

    Raises `InputError` if the directory has results of other settings.
    """
    requested = _CascadeSettings(
        budget=settings.budget or DEFAULT_BUDGET,
        feedback=settings.feedback or "scores",
        targeted=settings.targeted,
    )
    stages = [stage for stage in read_stages(directory) if stage.attacked_records]
    path = directory / _CASCADE_FILE
    if path.exists():
        stored = read_config(path, _StoredCascade, _FORMAT)
    else:
        paths = tuple(map(_get_relative_path, stages))
        stored = _StoredCascade(settings=requested, outdated_stages=paths)
    outdated_stages = [
        stage for stage in stages if _get_relative_path(stage) in stored.outdated_stages
    ]
    if len(outdated_stages) < len(stages):
        require_same_experiment(directory, stored.settings, requested)
    _require_same_threat_model(outdated_stages, victim, requested)
    write_config(path, _FORMAT, stored.replace(settings=requested))
    return outdated_stages

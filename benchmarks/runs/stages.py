"""An evaluation's stored stages. Each is a run in `<victim directory>/<area>/<attack>`."""

from pathlib import Path
from typing import NamedTuple

from patch_env.benchmarks.runs.accuracy import ATTACK_NAMES
from patch_env.benchmarks.runs.baselines import BASELINES_FILE
from patch_env.benchmarks.runs.directory import Run
from patch_env.benchmarks.runs.run_settings import SETTINGS_FILE


class StagePosition(NamedTuple):
    """A stage's victim directory, its area in percent, and its index in `ATTACK_NAMES`."""

    victim_directory: Path
    area: float
    attack_index: int


def get_attack_name(stage: Run) -> str:
    """Return the directory's name up to its first hyphen: `replay` for `replay-lavan`."""
    return stage.directory.name.partition("-")[0]


def is_stage(run: Run) -> bool:
    """Whether `run` is in `<area>/<attack>` below a directory with an evaluation's baselines."""
    area_directory = run.directory.parent
    has_baselines = (area_directory.parent / BASELINES_FILE).exists()
    has_area_name = area_directory.name.replace(".", "", 1).isdecimal()
    return has_baselines and has_area_name and get_attack_name(run) in ATTACK_NAMES


def get_stage_position(stage: Run) -> StagePosition:
    area_directory = stage.directory.parent
    attack_index = ATTACK_NAMES.index(get_attack_name(stage))
    return StagePosition(area_directory.parent, float(area_directory.name), attack_index)


def read_stages(victim_directory: Path, area: float | None = None) -> list[Run]:
    """Return a victim's stages at `area`, by default at all areas."""
    area_pattern = "*" if area is None else f"{area:g}"
    paths = sorted(victim_directory.glob(f"{area_pattern}/*/{SETTINGS_FILE}"))
    return list(filter(is_stage, (Run.read(path.parent, path.parent.name) for path in paths)))

"""Runs an evaluation's stages for one victim, or reads those that have run before."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from patch_env.agents.experiment import Experiment, create_experiment
from patch_env.agents.settings import TEXTURE_SETTINGS, AttackSettings
from patch_env.benchmarks.runs.accuracy import ATTACK_VERSION
from patch_env.benchmarks.runs.directory import Run, has_results, read_defaults
from patch_env.benchmarks.runs.jobs import Job
from patch_env.benchmarks.runs.replay import replay_run
from patch_env.benchmarks.runs.run_settings import SETTINGS_FILE, read_run_settings
from patch_env.benchmarks.runs.runner import Executor, run_jobs
from patch_env.benchmarks.runs.stage_plan import PlannedAttack
from patch_env.benchmarks.runs.stages import read_stages
from patch_env.errors import DownloadError, InputError
from patch_env.spaces.space import compute_square_side
from patch_env.victims.victim import Victim


def _select_pixel_stage_directory(first_directory: Path, side: int) -> Path:
    """Return `first_directory` for the first patch side, and one ending in `-<side>` for others."""
    has_settings = (first_directory / SETTINGS_FILE).exists()
    if not has_settings or read_run_settings(first_directory).preset == f"Pixel_{side}":
        return first_directory
    return first_directory.with_name(f"{first_directory.name}-{side}")


@dataclass(frozen=True)
class StageRunner:
    """The stages of one victim.

    Attributes:
        settings: the attack settings that all stages have in common.
        directory: the victim's output directory.
        source_directory: that of the victim without its outermost defence, if it has one.
        outdated_directories: of the stages that an earlier release's attacks made. None of them is
            resumed, and new stages take other names.
        image_sizes: each image's (height, width) at the victim's input, by job key.
    """

    victim: Victim
    settings: AttackSettings
    directory: Path
    source_directory: Path | None
    outdated_directories: Collection[Path]
    image_sizes: Mapping[str, tuple[int, int]]
    executor: Executor

    def run_attack(
        self, attack: PlannedAttack, area: float, jobs: Sequence[Job], suffix: str = ""
    ) -> list[Run]:
        """Run `attack` at `area` (percent), and return its stages. `suffix` extends their names."""
        if self.outdated_directories:
            suffix += f"-v{ATTACK_VERSION}"
        directory = self.directory / f"{area:g}" / f"{attack.name}{suffix}"
        match attack.name:
            case "replay":
                return list(self._replay_source_successes(area, jobs))
            case "textures":
                return [self._run_stage(attack, f"TPA_N1_{area:g}%", jobs, directory)]
            case "pixels":
                return list(self._run_pixel_stages(attack, area, jobs, directory))
            case _:
                return [self._run_stage(attack, f"LaVAN_{area:g}%", jobs, directory)]

    def _create_experiment(self, attack: PlannedAttack, preset: str, directory: Path) -> Experiment:
        """A stage that has results keeps its agent, whether the network is available or not."""
        settings = self.settings.replace(
            preset=preset,
            budget=attack.budget,
            stall_queries=attack.stall_queries,
            **dict.fromkeys(() if attack.uses_textures else TEXTURE_SETTINGS),
        )

        def create_for_agent(agent: str | None) -> Experiment:
            stored_defaults = read_defaults(directory, agent)
            return create_experiment(settings.replace(agent=agent), stored_defaults, self.victim)

        if attack.offline_agent is None:
            return create_for_agent(attack.agent)
        if has_results(directory):
            began_offline = read_run_settings(directory).agent == attack.offline_agent
            return create_for_agent(attack.offline_agent if began_offline else attack.agent)
        try:
            return create_for_agent(attack.agent)
        except DownloadError as error:
            message = f"stage {attack.name} uses the weaker agent {attack.offline_agent}: {error}"
            warnings.warn(message, stacklevel=2)
            return create_for_agent(attack.offline_agent)

    def _run_stage(
        self, attack: PlannedAttack, preset: str, jobs: Sequence[Job], directory: Path
    ) -> Run:
        """Raises `InputError` if any attack ended in an error."""
        experiment = self._create_experiment(attack, preset, directory)
        title = f"{self.victim.name}, {attack.name}, {experiment.preset.name}"
        records = run_jobs(experiment, list(jobs), directory, self.executor, title)
        for record in records:
            if record.is_error:  # The image would otherwise count as robust.
                raise InputError(f"{record.image}: {record.error}. Run again to retry it")
        return Run(directory, directory.name, read_run_settings(directory), records)

    def _run_pixel_stages(
        self, attack: PlannedAttack, area: float, jobs: Sequence[Job], first_directory: Path
    ) -> Iterator[Run]:
        """Run one stage for each patch side, since the preset fixes the side in pixels."""
        jobs_by_side = defaultdict(list)
        for job in jobs:
            jobs_by_side[compute_square_side(area / 100, self.image_sizes[job.key])].append(job)
        for side, side_jobs in jobs_by_side.items():
            directory = _select_pixel_stage_directory(first_directory, side)
            yield self._run_stage(attack, f"Pixel_{side}", side_jobs, directory)

    def _replay_source_successes(self, area: float, jobs: Sequence[Job]) -> Iterator[Run]:
        """Replay, against the whole defence, the patches that broke the victim without it."""
        assert self.source_directory is not None
        predictions = {job.key: job.task.clean_prediction for job in jobs}
        for source in read_stages(self.source_directory, area):
            directory = self.directory / f"{area:g}" / f"replay-{source.directory.name}"
            has_patches = any(
                record.is_success and record.task in predictions for record in source.records
            )
            if has_patches and directory not in self.outdated_directories:
                replay_run(source, self.victim, directory, predictions)
                yield Run.read(directory, directory.name)

"""`clean.json`: each image's label, and the victim's prediction and certificate without a patch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import batched, groupby
from pathlib import Path

from pydantic import Field

from patch_env.agents.attack import EAGER_QUERY_COUNT
from patch_env.benchmarks.runs.jobs import Job
from patch_env.config import Config
from patch_env.errors import InputError
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.identity.probe import Probe, StoredResult, create_probe
from patch_env.inputs.files import Json, read_config, write_config
from patch_env.inputs.prefetching import prefetch_images
from patch_env.patches import Canvas
from patch_env.progress import create_progress_bar
from patch_env.scoring.classification import classify_canvases
from patch_env.scoring.defended import DefendedScorer
from patch_env.scoring.selection import create_scorer
from patch_env.victims.victim import Victim

BASELINES_FILE = "clean.json"
_FORMAT = 2
_BATCH_SIZE = 32


class Baseline(Config):
    """One image before any attack. Only a correct prediction can be certified.

    Attributes:
        wrong_mask_pair: two masks of PatchCleanser that give a wrong label, if any are known.
    """

    label: int
    prediction: int
    certified: bool
    wrong_mask_pair: tuple[int, int] | None = Field(default=None, repr=False)

    @property
    def is_correct(self) -> bool:
        return self.prediction == self.label


class StoredBaselines(Config):
    """The content of `clean.json`.

    Attributes:
        victim: what `Victim.describe` returned.
        images: by job key.
        unverified_images: those of format 1, whose labels and certificates may be wrong. Each
            moves to `images` once it has been recomputed with the same result.
    """

    victim: Json
    probe: Probe | None
    images: dict[str, Baseline]
    unverified_images: dict[str, Baseline]


def _migrate_from_format_1(content: Json) -> Json:
    unverified_images = content.pop("photos")
    return content | {"images": {}, "unverified_images": unverified_images}


def read_baselines(victim_directory: Path) -> StoredBaselines:
    path = victim_directory / BASELINES_FILE
    return read_config(path, StoredBaselines, _FORMAT, _migrate_from_format_1)


def _open_baselines(victim: Victim, jobs: Sequence[Job], directory: Path) -> StoredBaselines:
    """Return the baselines in `directory`, or empty ones. Raises if they are another victim's."""
    images = [job.task.image for job in jobs]
    if not (directory / BASELINES_FILE).exists():
        probe = create_probe(victim.inner, images)
        return StoredBaselines(
            victim=victim.describe(), probe=probe, images={}, unverified_images={}
        )
    stored = read_baselines(directory)
    results = [
        StoredResult(job.task.name, job.task.image, stored.images[job.key].prediction)
        for job in jobs
        if job.key in stored.images
    ]
    # The inner classifier gives scores, where a certified defence gives only labels.
    probe_check = VictimCheck(victim.inner, stored.probe, images)
    result_check = VictimCheck(victim, None, results=results)
    require_same_experiment(directory, stored.victim, victim.describe(), probe_check, result_check)
    return stored


def _classify_images(victim: Victim, jobs: Sequence[Job]) -> Iterator[tuple[Canvas, int]]:
    """Yield each job's clean image, with the victim's class for it."""
    scorer = create_scorer(victim, eager_query_count=EAGER_QUERY_COUNT)
    batch_size = 1 if victim.defence else _BATCH_SIZE  # A defence fills batches with one image.
    with closing(prefetch_images([job.task for job in jobs], victim.framing, batch_size)) as tasks:
        canvases = (Canvas(victim.prepare(task.image)) for task in tasks)
        for _, equal_sized in groupby(canvases, lambda canvas: canvas.pixels.shape):
            for batch in batched(equal_sized, batch_size, strict=False):
                yield from zip(batch, classify_canvases(victim, scorer, batch), strict=True)


def _compute_baseline(
    victim: Victim, job: Job, canvas: Canvas, prediction: int, predicted_label: int | None
) -> Baseline:
    if job.task.label is not None:
        label = victim.classes.get_index(job.task.label, f"the label of {job.task.name}")
    else:
        label = prediction if predicted_label is None else predicted_label
    baseline = Baseline(label=label, prediction=prediction, certified=False)
    if baseline.is_correct and isinstance(scorer := create_scorer(victim), DefendedScorer):
        is_certified, wrong_mask_pair = scorer.run_certification(canvas, label)
        return baseline.replace(certified=is_certified, wrong_mask_pair=wrong_mask_pair)
    return baseline


def compute_baselines(
    victim: Victim, jobs: Sequence[Job], directory: Path, predicted_labels: Mapping[str, int]
) -> dict[str, Baseline]:
    """Return each job's baseline by its key, and cache it in `directory`.

    Args:
        predicted_labels: the undefended model's predictions, by job key, which stand in for
            missing labels. Empty if `victim` is that model.
    """
    stored = _open_baselines(victim, jobs, directory)
    baselines = dict(stored.images)
    unverified = dict(stored.unverified_images)

    def save_baselines() -> None:
        content = stored.replace(images=baselines, unverified_images=unverified)
        write_config(directory / BASELINES_FILE, _FORMAT, content)

    pending_jobs = [job for job in jobs if job.key not in baselines]
    for job, (canvas, prediction) in create_progress_bar(
        iterable=zip(pending_jobs, _classify_images(victim, pending_jobs), strict=True),
        total=len(pending_jobs),
        unit="image",
        desc=f"{victim.name}, clean",
    ):
        baseline = _compute_baseline(victim, job, canvas, prediction, predicted_labels.get(job.key))
        stored_baseline = unverified.pop(job.key, baseline)
        if stored_baseline.replace(wrong_mask_pair=baseline.wrong_mask_pair) != baseline:
            raise InputError(
                f"cannot resume {directory}: {job.task.name} is stored with {stored_baseline}, "
                f"but has {baseline}. Pass a new --out directory"
            )
        baselines[job.key] = baseline
        if victim.certified_area is not None:  # A certificate takes hundreds of forward passes.
            save_baselines()
    if pending_jobs:
        save_baselines()
    return {job.key: baselines[job.key] for job in jobs}

"""`harden_model`: fine-tune a classifier, so that PatchCleanser certifies more of its images."""

import os
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from patch_env.agents.description import describe_victim
from patch_env.agents.learning.holdout import iterate_tasks
from patch_env.agents.settings import VICTIM_SETTINGS, VictimSettings
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.errors import InputError
from patch_env.hardening.class_coverage import (
    find_missing_classes,
    remove_classes,
    require_coverage,
)
from patch_env.hardening.directory import (
    FORMAT_VERSION,
    INITIAL_MODEL_FILE,
    MODEL_FILE,
    RESULT_FILE,
    Checkpoint,
    Progress,
    read_checkpoint,
)
from patch_env.hardening.labelled_images import split_images
from patch_env.hardening.measurement import HeldOutEvaluator
from patch_env.hardening.result import HardeningResult, RegressionError
from patch_env.hardening.settings import DEFAULT_MAX_CLEAN_DROP, HardeningSettings
from patch_env.hardening.trainable import copy_victim, require_trainable
from patch_env.hardening.trainer import Trainer, TrainerState
from patch_env.hardening.training_run import TrainingRun
from patch_env.identity.check import VictimCheck, require_same_experiment
from patch_env.identity.hashes import hash_tasks
from patch_env.identity.probe import create_probe
from patch_env.inputs.files import Json, PathLike, lock_directory, write_versioned
from patch_env.inputs.images import ImageLike
from patch_env.inputs.tasks import Task, TasksLike, read_tasks
from patch_env.patches import to_unit
from patch_env.seeding import seed_global_generators
from patch_env.torch_state import DeviceLike, reset_torch_modes
from patch_env.victims.loading import is_model_file
from patch_env.victims.lookup import VictimLike, as_victim
from patch_env.victims.victim import Victim


@reset_torch_modes(gradients=True)
def harden_model(
    victim: VictimLike,
    tasks: TasksLike,
    out: PathLike,
    area: float = 2,
    *,
    eval_tasks: TasksLike | None = None,
    max_clean_drop: float = DEFAULT_MAX_CLEAN_DROP,
    device: DeviceLike = None,
    progress: bool = True,
    **settings: Any,
) -> HardeningResult:
    """Fine-tune a copy of `victim` into `out/model.safetensors`, or resume the run in `out`.

    Args:
        victim: a name, a torch module or a `Victim` of either.
        tasks: labelled images of every class of the victim.
        area: of the square patch to certify against, in percent of the image.
        eval_tasks: the images that select the best checkpoint and measure it. By default a tenth
            of `tasks`, at most 100. They are excluded from training.
        max_clean_drop: the clean accuracy that a gain in certified accuracy may cost, in points.
        settings: the fields of `HardeningSettings`, such as `recipe` and `epochs`, and arguments of
            `Victim`, such as `checkpoint` and `classes`.

    Raises:
        RegressionError: if the model got worse on the held-out images. The files are still written.
    """
    victim_arguments = {name: settings.pop(name) for name in VICTIM_SETTINGS if name in settings}
    hardening_settings = HardeningSettings(area=area, **settings)
    defence = PatchCleanser(hardening_settings.area)
    if not (isinstance(max_clean_drop, Real) and max_clean_drop >= 0):
        raise InputError(f"max_clean_drop must be 0 or more points; got {max_clean_drop!r}")
    training_tasks = read_tasks(tasks)
    held_out_tasks = None if eval_tasks is None else read_tasks(eval_tasks)
    directory = Path(out).expanduser()

    # Building a model draws from the global generators, and so may a user's model or dataset.
    with seed_global_generators(np.random.default_rng(hardening_settings.seed)):
        original = _load_victim(victim, device, VictimSettings(**victim_arguments), training_tasks)
        images = split_images(original, training_tasks, held_out_tasks)
        missing_classes = find_missing_classes(images.training.labels, original.classes)
        require_coverage(missing_classes, original.classes, hardening_settings.restrict_classes)
        initial_victim = copy_victim(original)
        if missing_classes:
            sample_images = to_unit(images.training.load_batch(np.arange(2)))
            remove_classes(initial_victim, missing_classes, sample_images)
        trainer = Trainer(initial_victim, images.training, hardening_settings)
        evaluator = HeldOutEvaluator(images.held_out, defence, progress)
        description = _describe_run(original, hardening_settings, training_tasks, held_out_tasks)

        with lock_directory(directory):
            checkpoint = _open_checkpoint(
                directory, description, original, training_tasks, trainer.get_state()
            )
            run = TrainingRun(directory, checkpoint, initial_victim, trainer, evaluator)
            final_progress = run.run_remaining_stages(progress)
            result = HardeningResult(
                settings=hardening_settings.replace(learning_rate=trainer.peak_rate),
                before=final_progress.before,
                after=final_progress.after,
                estimates=final_progress.estimates,
                best_step=final_progress.best_estimate.step,
                training_image_count=len(images.training),
                held_out_image_count=len(images.held_out),
                removed_class_count=len(missing_classes),
                model_path=directory / MODEL_FILE,
                initial_path=directory / INITIAL_MODEL_FILE,
            )
            content = result.model_dump(exclude={"model_path", "initial_path"})
            write_versioned(directory / RESULT_FILE, FORMAT_VERSION, content)
    if regression := result.find_regression(max_clean_drop):
        raise RegressionError(f"the model got worse: {regression}", result)
    return result


def _load_victim(
    victim: VictimLike, device: DeviceLike, settings: VictimSettings, tasks: Sequence[Task]
) -> Victim:
    """Return the probed victim, or raise `InputError` if it cannot be trained and certified."""
    if isinstance(victim, str | os.PathLike) and is_model_file(os.fspath(victim)):
        raise InputError(
            f"harden cannot train the file {victim}: pass the torch model as --victim, and its "
            "weights as --checkpoint"
        )
    loaded = as_victim(victim, device, None, settings.get_victim_arguments()).create_snapshot()
    require_trainable(loaded)
    description = loaded.probe(loaded.prepare(tasks[0].image))
    if description.feedback != "scores":
        raise InputError(f"harden needs a score for every class, which victim {loaded.name} lacks")
    if description.is_random:
        raise InputError(f"victim {loaded.name} is random, so none of its images can be certified")
    return loaded


def _describe_run(
    victim: Victim,
    settings: HardeningSettings,
    tasks: Sequence[Task],
    eval_tasks: Sequence[Task] | None,
) -> Json:
    return {
        **settings.to_json_dict(),
        **describe_victim(victim).to_json_dict(),
        "output": victim.probe().output_format.kind,
        "tasks_sha256": hash_tasks(tasks),
        "eval_tasks_sha256": None if eval_tasks is None else hash_tasks(eval_tasks),
    }


def _open_checkpoint(
    directory: Path,
    description: Json,
    victim: Victim,
    tasks: Sequence[Task],
    initial_state: TrainerState,
) -> Checkpoint:
    """Return the directory's checkpoint if it is of the same run, or else a new run's first."""
    images: Iterator[ImageLike] = (task.image for task in iterate_tasks(tasks))
    checkpoint = read_checkpoint(directory)
    if checkpoint is None:
        progress = Progress(description=description, probe=create_probe(victim, images))
        return Checkpoint(progress, initial_state, best_weights={})
    victim_check = VictimCheck(victim, checkpoint.progress.probe, images)
    require_same_experiment(directory, checkpoint.progress.description, description, victim_check)
    return checkpoint

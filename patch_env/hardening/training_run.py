"""The stages of one run in its directory: measure, train with checkpoints, and measure again."""

import math
import time
from contextlib import closing
from pathlib import Path

from patch_env.agents.monitor import TensorBoardLog
from patch_env.hardening.directory import (
    INITIAL_MODEL_FILE,
    MODEL_FILE,
    Checkpoint,
    Estimate,
    Progress,
    write_checkpoint,
    write_weights,
)
from patch_env.hardening.measurement import Accuracy, HeldOutEvaluator
from patch_env.hardening.trainable import copy_victim, copy_weights
from patch_env.hardening.trainer import Trainer
from patch_env.progress import create_progress_bar
from patch_env.victims.victim import Victim

ESTIMATE_COUNT = 4
"""The weights are candidates for the best checkpoint at this many evenly spaced steps."""

CHECKPOINT_INTERVAL_SECONDS = 60


class TrainingRun:
    """Continues from `checkpoint`. The caller holds the directory's lock."""

    def __init__(
        self,
        directory: Path,
        checkpoint: Checkpoint,
        initial_victim: Victim,
        trainer: Trainer,
        evaluator: HeldOutEvaluator,
    ) -> None:
        self._directory = directory
        self._progress = checkpoint.progress
        self._best_weights = checkpoint.best_weights
        self._initial_victim = initial_victim
        self._trainer = trainer
        self._evaluator = evaluator
        self._last_write_time = time.monotonic()
        trainer.restore_state(checkpoint.trainer_state)

    def run_remaining_stages(self, shows_progress: bool) -> Progress:
        self._write_checkpoint()  # First, since weights without a checkpoint block a resume.
        initial_path = self._directory / INITIAL_MODEL_FILE
        if not initial_path.exists():
            write_weights(initial_path, copy_weights(self._initial_victim))
        if self._progress.after is None:
            resumed_at = self._progress.step + 1 if self._progress.before else 0
            log = TensorBoardLog(
                self._directory / "tensorboard", lambda: self._progress.step, resumed_at
            )
            with closing(log):
                if self._progress.before is None:
                    self._measure_accuracy("before", self._initial_victim, log)
                self._train(log, shows_progress)
                best_victim = copy_victim(self._initial_victim, self._best_weights)
                self._measure_accuracy("after", best_victim, log)
        write_weights(self._directory / MODEL_FILE, self._best_weights)
        return self._progress

    def _write_checkpoint(self) -> None:
        checkpoint = Checkpoint(self._progress, self._trainer.get_state(), self._best_weights)
        write_checkpoint(self._directory, checkpoint)
        self._last_write_time = time.monotonic()

    def _measure_accuracy(self, stage: str, victim: Victim, log: TensorBoardLog) -> None:
        accuracy: Accuracy = self._evaluator.measure_accuracy(victim, f"certifying {stage}")
        for name, value in accuracy:
            log(f"held_out/{name}", value)
        self._progress = self._progress.replace(**{stage: accuracy})
        self._write_checkpoint()

    def _train(self, log: TensorBoardLog, shows_progress: bool) -> None:
        step_count = self._trainer.step_count
        estimate_steps = {
            math.ceil(step_count * number / ESTIMATE_COUNT)
            for number in range(1, ESTIMATE_COUNT + 1)
        }
        first_step = self._progress.step
        with create_progress_bar(
            shown=shows_progress, desc="training", total=step_count, initial=first_step, unit="step"
        ) as bar:
            for step in range(first_step, step_count):
                loss = self._trainer.run_step(step)
                self._progress = self._progress.replace(step=step + 1)
                log("train/loss", loss)
                log("train/learning_rate", self._trainer.compute_learning_rate(step))
                bar.update()
                if step + 1 in estimate_steps:
                    certified = self._estimate_certified()
                    log("held_out/certified_estimate", certified)
                    bar.set_postfix_str(f"certified at most {certified:.0%}")
                    self._write_checkpoint()
                elif time.monotonic() - self._last_write_time > CHECKPOINT_INTERVAL_SECONDS:
                    self._write_checkpoint()

    def _estimate_certified(self) -> float:
        """Estimate the present weights' certified accuracy, and keep them if they are the best."""
        weights = copy_weights(self._trainer.model.victim)
        certified = self._evaluator.estimate_certified(copy_victim(self._initial_victim, weights))
        estimate = Estimate(step=self._progress.step, certified=certified)
        self._progress = self._progress.replace(estimates=(*self._progress.estimates, estimate))
        if self._progress.best_estimate == estimate:
            self._best_weights = weights
        return certified

"""Records an attack's history, and shows it in a progress bar and a TensorBoard log."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from patch_env.agents.result import Progress
from patch_env.inputs.files import PathLike
from patch_env.objective import Scores
from patch_env.oracle.oracle import Oracle
from patch_env.progress import create_progress_bar

# Most attacks end long before their budget, so a remaining time would mislead.
_BAR_FORMAT = "{bar}| {n_fmt}/{total_fmt} queries [{elapsed}, {rate_noinv_fmt}{postfix}]"


class _EventFile:
    """A new TensorBoard event file in `directory`.

    `SummaryWriter` costs four times as much for a point, which it hands to a thread of its own.
    """

    def __init__(self, directory: Path, purge_step: int | None) -> None:
        # These are slow to import.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._create_event = Event
        directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a directory's files in the order of their names.
        path = directory / f"events.out.tfevents.{time.time():.7f}.{os.getpid()}"
        self._records = RecordWriter(path.open("ab"))
        self._write_event(file_version="brain.Event:2")
        if purge_step is not None:
            self._write_event(step=purge_step, session_log={"status": SessionLog.START})

    def _write_event(self, **fields: object) -> None:
        self._records.write(self._create_event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def write_scalar(self, name: str, value: float, step: int) -> None:
        summary = {"value": [{"tag": name, "simple_value": float(value)}]}
        self._write_event(step=int(step), summary=summary)

    def close(self) -> None:
        self._records.close()


class TensorBoardLog:
    """`log(name, value)` adds a point at `step()`. Without a directory it does nothing.

    Args:
        resumed_at: points from this step on, which a killed run left, are hidden.
    """

    def __init__(
        self, logdir: PathLike | None, step: Callable[[], int], resumed_at: int | None = None
    ) -> None:
        self._get_step = step
        self._file = None if logdir is None else _EventFile(Path(logdir).expanduser(), resumed_at)

    def __call__(self, name: str, value: float) -> None:
        if self._file:
            self._file.write_scalar(name, value, self._get_step())

    def close(self) -> None:
        if self._file:
            self._file.close()


class Monitor:
    """Observes each batch of queries on `oracle`."""

    def __init__(self, oracle: Oracle, logdir: PathLike | None, shows_progress: bool) -> None:
        self._oracle = oracle
        self._best_reward = -math.inf
        self.history: list[Progress] = []
        self.log = TensorBoardLog(logdir, lambda: oracle.total_queries)
        self._bar = create_progress_bar(
            shown=shows_progress, total=oracle.budget, leave=False, unit="", bar_format=_BAR_FORMAT
        )
        oracle.observers.append(self._observe)

    def _observe(self, scores: Scores) -> None:
        self._best_reward = max(self._best_reward, scores.reward.max().item())
        self.history.append(
            Progress(self._oracle.total_queries, scores.reward.mean().item(), self._best_reward)
        )
        self.log("reward/mean", self.history[-1].mean_reward)
        self.log("reward/best", self._best_reward)
        self.log("area/mean", scores.area.mean())
        self._bar.set_postfix_str(f"best reward {self._best_reward:.2f}", refresh=False)
        self._bar.update(self._oracle.total_queries - self._bar.n)

    def close(self) -> None:
        self._bar.close()
        self.log.close()

"""The TensorBoard log, as TensorBoard reads it."""

from contextlib import closing
from itertools import count

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from patch_env.agents.monitor import TensorBoardLog


def read_points(directory):
    events = EventAccumulator(str(directory)).Reload().Scalars("loss")
    return [(event.step, event.value) for event in events]


def test_points_are_readable_before_the_log_is_closed(tmp_path):
    with closing(TensorBoardLog(tmp_path / "new", count(np.int64(1)).__next__)) as log:
        log("loss", np.float32(0.5))
        log("loss", 2)
        assert read_points(tmp_path / "new") == [(1, 0.5), (2, 2)]


def test_a_resumed_log_hides_the_points_from_its_step_on(tmp_path):
    with closing(TensorBoardLog(tmp_path, count(1).__next__)) as log:
        for _ in range(4):
            log("loss", 1)
    with closing(TensorBoardLog(tmp_path, lambda: 3, resumed_at=3)) as log:
        log("loss", 7)
    assert read_points(tmp_path) == [(1, 1), (2, 1), (3, 7)]

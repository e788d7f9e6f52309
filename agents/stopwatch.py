"""The time that one attack takes, without that of the attacks interleaved with it."""

import time


class Stopwatch:
    """Runs within each `with` block."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._start_time: float | None = None

    def __enter__(self) -> None:
        self._start_time = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds = self.get_seconds()
        self._start_time = None

    def add(self, seconds: float) -> None:
        self._seconds += seconds

    def get_seconds(self) -> float:
        if self._start_time is None:
            return self._seconds
        return self._seconds + time.perf_counter() - self._start_time

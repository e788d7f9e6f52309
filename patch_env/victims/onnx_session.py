"""ONNX Runtime sessions on the CPU, which stay usable after a fork."""

import os
from typing import NamedTuple

import torch

# Unless this is set before its import, the runtime sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

onnxruntime.disable_telemetry_events()

SPIN_MICROSECONDS = 1000
"""How long the runtime's idle threads spin. By default they would occupy the cores that an agent's
own training needs."""


class _CachedSession(NamedTuple):
    thread_count: int
    session: onnxruntime.InferenceSession


class SessionCache:
    """One session in each process for `graph`, which is a serialised model or its path."""

    def __init__(self, graph: bytes | str) -> None:
        self._graph = graph
        # Threads do not survive a fork, and closing their session would wait for them. So a child
        # process opens its own session, and keeps its parent's.
        self._sessions_by_pid: dict[int, _CachedSession] = {}

    def __reduce__(self) -> tuple[type, tuple[bytes | str]]:
        return SessionCache, (self._graph,)

    def get_session(self, thread_count: int | None = None) -> onnxruntime.InferenceSession:
        """Return this process's session. By default it has as many threads as torch uses."""
        pid = os.getpid()
        thread_count = thread_count or torch.get_num_threads()
        cached = self._sessions_by_pid.get(pid)
        if cached is None or cached.thread_count != thread_count:
            cached = _CachedSession(thread_count, self._open_session(thread_count))
            self._sessions_by_pid[pid] = cached
        return cached.session

    def _open_session(self, thread_count: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 4  # Errors are raised, so only fatal ones need logging.
        options.add_session_config_entry(
            "session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS)
        )
        return onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])

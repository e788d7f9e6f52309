"""Dividing a batch among threads, each of which scores its own images on ONNX Runtime.

For a small model that is up to 1.5 times as fast as dividing every layer among the threads.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch

from patch_env.victims.onnx_session import SessionCache, onnxruntime

type Session = onnxruntime.InferenceSession

PIXELS_PER_CHUNK = 2 * 224**2
"""A thread scores this many pixels in one call. More would fall out of its core's cache."""

MIN_IMAGES_PER_THREAD = 2
"""A smaller batch runs in one call, in which the threads divide each layer."""


@cache
def _get_executor(pid: int, thread_count: int) -> ThreadPoolExecutor:
    """Return the pool of process `pid`: threads do not survive a fork."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="patch_env_runtime")


class ChunkRunner:
    """The sessions of one serialised `graph`. It uses as many threads as torch does."""

    def __init__(self, graph: bytes) -> None:
        self._sessions = SessionCache(graph)
        self._single_thread_sessions = SessionCache(graph)

    def get_metadata(self, key: str) -> str | None:
        return self._sessions.get_session().get_modelmeta().custom_metadata_map.get(key)

    def run_chunks(
        self, images: np.ndarray, score_chunk: Callable[[Session, slice], np.ndarray]
    ) -> np.ndarray:
        """Return the scores of `images` [batch, 3, height, width].

        Args:
            score_chunk: returns the scores of a slice of `images`. It may be called concurrently.
        """
        thread_count = torch.get_num_threads()
        session = self._sessions.get_session(thread_count)
        if len(images) < MIN_IMAGES_PER_THREAD * thread_count:
            return score_chunk(session, slice(None))
        chunk_size = max(1, PIXELS_PER_CHUNK // images[0, 0].size)
        images_per_thread, remainder = divmod(len(images), thread_count)
        chunk_count = thread_count * math.ceil(images_per_thread / chunk_size)
        bounds = np.arange(chunk_count + 1) * (len(images) - remainder) // chunk_count
        chunks = [slice(start, stop) for start, stop in pairwise(bounds.tolist())]

        results: Iterator[np.ndarray] = map(partial(score_chunk, session), chunks)
        if thread_count > 1:
            score = partial(score_chunk, self._single_thread_sessions.get_session(thread_count=1))
            # An executor accepts no work after the main thread has returned.
            with suppress(RuntimeError):
                results = _get_executor(os.getpid(), thread_count).map(score, chunks)
        scores = list(results)
        if remainder:
            scores.append(score_chunk(session, slice(-remainder, None)))
        return np.concatenate(scores)

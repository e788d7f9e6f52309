"""Rate limiting and retries for a callable victim, which may be a remote service."""

import threading
import time
from collections.abc import Callable
from numbers import Real

from tenacity import RetryError, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from patch_env.errors import InputError, VictimError, format_error, require_count
from patch_env.torch_state import is_out_of_memory

INITIAL_RETRY_DELAY = 0.1
"""The delay before the first retry, in seconds. Each further delay is twice as long."""

_DETERMINISTIC_ERRORS = (
    *(InputError, ArithmeticError, AssertionError, AttributeError, ImportError, NameError),
    *(RuntimeError, TypeError, FileNotFoundError, IsADirectoryError, NotADirectoryError),
)
_TRANSIENT_CLIENT_STATUSES = (408, 409, 425, 429)
_RATE_LIMIT_LOCK = threading.Lock()


def _get_http_status(error: BaseException) -> int | None:
    """Return the status code of an error from urllib, requests, httpx or aiohttp."""
    for owner in (error, getattr(error, "response", None)):
        for attribute in ("status_code", "status"):
            status = getattr(owner, attribute, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


class Service:
    """Calls a function at most `calls_per_second` times a second, and retries transient errors."""

    def __init__(self, retries: int, calls_per_second: float | None) -> None:
        is_positive = isinstance(calls_per_second, Real) and calls_per_second > 0
        if calls_per_second is not None and not is_positive:
            raise InputError(
                f"calls_per_second must be a positive number; got {calls_per_second!r}"
            )
        self._retries = require_count("retries", retries, 20, 0)
        self._interval = 1 / calls_per_second if calls_per_second else 0
        self._next_call_time = 0.0
        self._has_succeeded = False

    def call_once(self, function: Callable[[], object]) -> object:
        if self._interval:
            with _RATE_LIMIT_LOCK:
                time.sleep(max(0, self._next_call_time - time.monotonic()))
                self._next_call_time = time.monotonic() + self._interval
        output = function()
        self._has_succeeded = True
        return output

    def call_with_retries(self, function: Callable[[], object]) -> object:
        """Raises `VictimError` if every attempt fails with a transient error."""
        try:  # Building a `Retrying` takes longer than a call to a small model.
            return self.call_once(function)
        except Exception as error:
            if not self._is_retryable(error):
                raise
        time.sleep(INITIAL_RETRY_DELAY)
        retrying = Retrying(
            retry=retry_if_exception(self._is_retryable),
            stop=stop_after_attempt(self._retries),
            wait=wait_exponential(2 * INITIAL_RETRY_DELAY, max=60),
        )
        try:
            return retrying(self.call_once, function)
        except RetryError as error:
            cause = error.last_attempt.exception() or error
            message = f"victim failed {1 + self._retries} times in a row: {format_error(cause)}"
            raise VictimError(message) from cause

    def _is_retryable(self, error: BaseException) -> bool:
        if not self._retries or not isinstance(error, Exception):
            return False
        if status := _get_http_status(error):
            return status >= 500 or status in _TRANSIENT_CLIENT_STATUSES
        if (
            isinstance(error, _DETERMINISTIC_ERRORS)
            or type(error) is ValueError  # Its subclass JSONDecodeError can be transient.
            or type(error).__module__.startswith("onnxruntime.")
            or is_out_of_memory(error)
        ):
            return False
        # HTTP clients share no base class, but a function that has succeeded can succeed again.
        return isinstance(error, OSError) or self._has_succeeded

"""Retries and rate limits for a victim that is a remote service."""

import time
from types import SimpleNamespace
from urllib.error import HTTPError

import numpy as np
import pytest
from tiny import RedRegionClassifier, create_dark_image

from patch_env import Victim, VictimError, attack
from patch_env.victims.onnx_session import onnxruntime
from patch_env.victims.service import Service


class FlakyService:
    """Overwrites its input and raises whenever `should_fail(call_count)` is true."""

    def __init__(self, should_fail):
        self.should_fail = should_fail
        self.call_count = 0
        self.image_count = 0

    def __call__(self, images):
        self.call_count += 1
        if self.should_fail(self.call_count):
            images.zero_()
            raise ConnectionError("503")
        self.image_count += len(images)
        return RedRegionClassifier()(images)


class ClientError(Exception):
    """Like the errors of requests and httpx."""

    def __init__(self, status_code):
        self.response = SimpleNamespace(status_code=status_code)


@pytest.fixture
def delays(monkeypatch):
    """The arguments of `time.sleep`, which returns at once."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def test_failed_calls_change_no_result_and_are_not_charged(delays):
    reliable = FlakyService(lambda call_count: False)
    flaky = FlakyService(lambda call_count: call_count % 4 in (1, 2))
    expected = attack(create_dark_image(), reliable, preset="MPA_RGB", budget=64)
    result = attack(create_dark_image(), flaky, preset="MPA_RGB", budget=64)
    assert result.record() | {"seconds": 0} == expected.record() | {"seconds": 0}
    assert flaky.image_count == reliable.image_count
    assert delays[:4] == [0.1, 0.2, 0.1, 0.2]


def test_error_after_the_last_retry_has_the_best_placement(delays):
    reliable = FlakyService(lambda call_count: False)
    expected = attack(create_dark_image(), reliable, preset="MPA_RGB", budget=24)
    successful_call_count = reliable.call_count - 1  # All but the final check.
    flaky = FlakyService(lambda call_count: call_count > successful_call_count)
    with pytest.raises(VictimError, match="failed 3 times in a row: ConnectionError: 503") as info:
        attack(create_dark_image(), Victim(flaky, retries=2), preset="MPA_RGB")
    assert np.array_equal(info.value.best.image, expected.image)
    assert flaky.call_count == successful_call_count + 3
    assert any("After 24 queries" in note for note in info.value.__notes__)


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (TimeoutError(), True),
        (KeyError("predictions"), True),
        (ClientError(503), True),
        (HTTPError("", 429, "too many requests", {}, None), True),
        (HTTPError("", 413, "payload too large", {}, None), False),
        (ClientError(401), False),
        (FileNotFoundError("weights"), False),
        (ZeroDivisionError(), False),
        (TypeError(), False),
        (onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument(), False),
    ],
)
def test_only_transient_errors_are_retried(delays, error, is_transient):
    def raise_error():
        raise error

    service = Service(retries=3, calls_per_second=None)
    service.call_once(lambda: None)
    with pytest.raises(VictimError if is_transient else type(error)):
        service.call_with_retries(raise_error)
    assert delays == ([0.1, 0.2, 0.4] if is_transient else [])


def test_calls_are_spaced_by_the_rate_limit(monkeypatch, delays):
    monkeypatch.setattr(time, "monotonic", lambda: 5 + sum(delays))
    call_times = []

    def classify(images):
        call_times.append(time.monotonic())
        return RedRegionClassifier()(images)

    attack(create_dark_image(), Victim(classify, calls_per_second=4), preset="MPA_RGB", budget=24)
    assert set(np.diff(call_times)) == {0.25}

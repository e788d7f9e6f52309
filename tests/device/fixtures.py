"""Fixtures for tests that need an accelerator."""

import pytest
from device.simulator import get_accelerator


@pytest.fixture(scope="session")
def accelerator():
    """The real or simulated accelerator. Without one, test_subprocess.py runs the test."""
    device = get_accelerator()
    if device is None:
        pytest.skip("needs an accelerator: pass `-p device.simulator` to simulate one")
    return device

"""Without an accelerator, hands each test that needs one to test_subprocess.py."""

import pytest
from device.simulator import get_accelerator

_TEST_IDS = pytest.StashKey[list[str]]()


@pytest.hookimpl(trylast=True)  # After -k and -m have been applied.
def pytest_collection_modifyitems(config, items):
    subprocess_items = [item for item in items if "accelerator_test_ids" in item.fixturenames]
    accelerator_items = [item for item in items if "accelerator" in item.fixturenames]
    if not subprocess_items:
        return
    if accelerator_items and get_accelerator() is None:
        config.stash[_TEST_IDS] = [item.nodeid for item in accelerator_items]
        deselected_items = accelerator_items
    else:
        deselected_items = subprocess_items
    config.hook.pytest_deselected(items=deselected_items)
    items[:] = [item for item in items if item not in deselected_items]


@pytest.fixture
def accelerator_test_ids(pytestconfig):
    """The node ids of the selected tests that use the `accelerator` fixture."""
    return pytestconfig.stash[_TEST_IDS]

"""Runs the accelerator tests on the simulator. Installing it cannot be undone in a process."""

import os
import subprocess
import sys


def test_the_accelerator_tests_pass_on_the_simulator(pytestconfig, accelerator_test_ids):
    command = [sys.executable, "-m", "pytest", "-p", "device.simulator", "-p", "no:cacheprovider"]
    command += ["--tb=short", *accelerator_test_ids]
    # These variables could load another simulator, which would displace ours.
    environment = os.environ | {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    process = subprocess.run(
        command,
        cwd=pytestconfig.rootpath,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"{len(accelerator_test_ids)} passed" in process.stdout

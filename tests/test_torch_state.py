"""Importing and using the package leaves torch's settings alone."""

import os
import subprocess
import sys

import pytest

FORK_SCRIPT = """
import os, torch
from patch_env import Victim

def print_thread_count_in_child(action):
    if os.fork() == 0:
        action()
        print(torch.get_num_threads(), flush=True)
        os._exit(0)
    os.wait()

def create_victim():
    Victim(torch.nn.Flatten())

def set_threads_and_create_victim():
    torch.set_num_threads(3)
    create_victim()

torch.set_num_threads(2)
create_victim()
print_thread_count_in_child(lambda: None)
print_thread_count_in_child(create_victim)
print_thread_count_in_child(set_threads_and_create_victim)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_a_forked_child_is_limited_to_one_thread_only_if_it_uses_the_package():
    output = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT], text=True, timeout=120)
    unrelated_child, package_user, explicit_count = map(int, output.split())
    assert unrelated_child == 2
    assert package_user == 1
    assert explicit_count == 3

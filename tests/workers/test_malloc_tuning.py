"""Tests that a worker retains freed memory unless malloc is tuned by the user, and trims it when idle."""

import platform
import subprocess
import sys

import pytest

from fastload.workers import malloc_tuning

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

# The script loads only malloc_tuning.py, since importing torch would take seconds.
SCRIPT = """
import queue, resource, runpy, sys

class EmptyQueue:
    def get(self, timeout=None):
        if timeout:
            raise queue.Empty

def causes_page_faults():
    initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    arrays = [b"x" * (1 << 20) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count > 200

module = runpy.run_path(sys.argv[1])
module["retain_freed_memory"]()
causes_page_faults()
print(causes_page_faults(), module["wait_for_message"](EmptyQueue()), causes_page_faults())
"""


@pytest.mark.parametrize(
    ("environment", "expects_page_faults"),
    [
        ({}, False),
        ({"MALLOC_TRIM_THRESHOLD_": "0"}, True),
        ({"GLIBC_TUNABLES": "glibc.malloc.top_pad=0"}, True),
    ],
)
def test_freed_memory_is_reused(environment, expects_page_faults):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, malloc_tuning.__file__], env=environment, text=True
    )
    assert output.split() == [str(expects_page_faults), "None", "True"]

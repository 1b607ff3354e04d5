"""A forked process gets the pages that the last one wrote to copied ahead."""

import os
import re
import subprocess
import sys

import pytest

KERNEL = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
SERVER = """
import os, resource
from zeroscope.launch.forkserver.pages import WrittenPages

memory, pages = bytearray(b"a") * 40_000_000, WrittenPages()
for is_needed in (False, True, False):
    if os.fork() == 0:
        pages.copy_ahead(lambda: is_needed)
        assert memory.count(b"a") == len(memory)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        memory[::4096] = bytes(len(range(0, len(memory), 4096)))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, flush=True)
        pages.note()
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap") or KERNEL < [5, 14], reason="needs Linux 5.14")
def test_the_next_child_takes_no_faults_unless_it_is_needed_at_once():
    printed = subprocess.run([sys.executable, "-c", SERVER], capture_output=True, text=True, check=True).stdout
    first, hurried, prepared = map(int, printed.split())
    assert min(first, hurried) > 9_000 and prepared < 100

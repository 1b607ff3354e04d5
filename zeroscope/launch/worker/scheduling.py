"""How the kernel schedules a CPU rank's threads."""

from __future__ import annotations

import contextlib
import os
import sys


def schedule_as_batch() -> None:
    """Keep a thread that wakes from taking a core from one that is running. Threads started later inherit that.

    Each collective wakes gloo's threads, which would interrupt a rank that is about to wait for them anyway. Where
    there are no more cores than ranks, that is a tenth of a short run. The rank's share of the cores is unchanged.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A sandbox may refuse.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

"""Looks at a running job that was not recorded, and leaves it running."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from zeroscope.api.trace import Trace
from zeroscope.errors import LaunchError
from zeroscope.readers.live.nodes import file_name
from zeroscope.readers.live.processes import find_ranks
from zeroscope.readers.live.sampling import sample_job


def attach(pids: Sequence[int], seconds: float) -> Trace:
    """`pids` are the job's launcher or its ranks. With none, it takes the caller's own ranks on this machine."""
    if not 0 < seconds < math.inf:
        raise LaunchError(f"--seconds takes a number above 0, not {seconds:g}")
    return Trace(sample_job(find_ranks(pids), seconds))


def save_for_merging(trace: Trace, folder: Path) -> Path:
    return trace.save(folder / file_name(trace.run))

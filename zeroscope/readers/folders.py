"""Finds in folders what a job has left that was not recorded, and reads it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from zeroscope.readers.flight_recorder import is_dump, read_dumps
from zeroscope.readers.live import nodes
from zeroscope.trace.run import Run
from zeroscope.trace.streams.discovery import files_under
from zeroscope.trace.streams.stream import SUFFIX


def read_unrecorded(paths: Sequence[Path], wanted: str | None) -> Run | None:
    """The stacks from `attach`, or else the flight recorder's dumps. None beside streams, which tell more."""
    found = (file for path in paths for file in ([path] if os.path.isfile(path) else files_under(path)))
    files = list({file.resolve(): file for file in found}.values())
    if any(file.name.endswith(SUFFIX) for file in files):
        return None
    if stacks := [file for file in files if file.name.endswith(nodes.SUFFIX)]:
        return nodes.merge_nodes(stacks, wanted)
    dumps = list(filter(is_dump, files))
    return read_dumps(dumps) if dumps else None

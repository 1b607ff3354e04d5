"""Finds the files that both runs wrote, in formats whose tensors were not compared, and that differ."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Collection
from pathlib import Path

from zeroscope.trace.twin_notes import DifferingFile


def differing_files(
    sharded_scratch: Path | None, twin_scratch: Path, since: float, compared: Collection[str]
) -> list[DifferingFile]:
    """`since` is when the twin started. `compared` are the files and folders whose tensors it has compared."""
    found, written = [], twin_scratch / "files"
    covered = {Path(os.path.realpath(path)) for path in compared}
    for folder, _, names in os.walk(written):
        for twins in (Path(folder, name) for name in sorted(names)):
            path = "/" / twins.relative_to(written)
            sharded = path if sharded_scratch is None else sharded_scratch / "files" / twins.relative_to(written)
            if "__pycache__" in path.parts or not covered.isdisjoint((path, *path.parents)):
                continue
            # The scratch folder also has copies of older files, with their times. File systems round times down.
            both_wrote = twins.is_file() and sharded.is_file() and twins.stat().st_mtime >= since - 0.05
            if both_wrote and not filecmp.cmp(sharded, twins, shallow=False):
                found.append(DifferingFile(path.name, sharded.stat().st_size, twins.stat().st_size))
    return found

"""Counts how often each line of the user's runs in a trial whose scratch folder asks for it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from zeroscope.origins import is_users

_FOLDER = "line-counts"
LineCounts = dict[str, dict[int, int]]
"""By a file's real path or a cell's name, and then by line."""


def counted_name(name: str) -> str:
    return name if name.startswith("<") else os.path.realpath(name)


def ask_for_counts(scratch: Path) -> None:
    (scratch / _FOLDER).mkdir()


def read_counts(scratch: Path, rank: int) -> LineCounts:
    """Empty for a rank that was ended early."""
    path = scratch / _FOLDER / str(rank)
    files = json.loads(path.read_text()) if path.exists() else {}
    return {name: {int(line): count for line, count in lines.items()} for name, lines in files.items()}


@contextlib.contextmanager
def counting_lines(scratch: str, rank: str) -> Iterator[None]:
    """On this thread. A launcher's worker runs inside its launcher's block, and is counted by that."""
    if not os.path.isdir(f"{scratch}/{_FOLDER}") or sys.gettrace() is not None:
        yield
        return
    counts, pid = defaultdict[str, Counter[int]](Counter), os.getpid()
    tracers: dict[str, Any] = {}

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        counts[frame.f_code.co_filename][frame.f_lineno] += event == "line"
        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if (file := frame.f_code.co_filename) not in tracers:
            tracers[file] = on_line if is_users(file) else None
        return tracers[file]

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
        if os.getpid() == pid:
            files = defaultdict[str, Counter[int]](Counter)
            for name, lines in counts.items():
                files[counted_name(name)].update(lines)
            Path(scratch, _FOLDER, rank).write_text(json.dumps(files))

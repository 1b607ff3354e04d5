"""Writing to standard output and standard error."""

from __future__ import annotations

import io
import os
import shutil
import sys
from typing import TextIO


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def takes_color(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def terminal_style() -> tuple[bool, int]:
    """Whether standard output takes colour, and how wide to write."""
    return takes_color(sys.stdout), min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 100


def write(stream: TextIO, text: str) -> None:
    """A pager that has seen enough, or a narrow encoding, must not cost the run its trace."""
    try:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(report: str) -> None:
    """A report that goes to a file or a pipe is UTF-8, whatever the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    write(sys.stdout, report)

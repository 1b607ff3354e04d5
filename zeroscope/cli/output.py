"""The `-o` of the commands that render a trace."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from zeroscope.api.trace import Trace

_ENDINGS = {
    ".zeroscope.json": "trace",
    ".gz": "trace",
    ".perfetto.json": "perfetto",
    ".json": "json",
    ".md": "markdown",
    ".html": "html",
    ".svg": "svg",
    ".txt": "text",
}


def implied_format(output: Path) -> str | None:
    return next((format for ending, format in _ENDINGS.items() if output.name.lower().endswith(ending)), None)


def refuse_to_overwrite(output: Path | None, inputs: Iterable[str], noun: str) -> None:
    from zeroscope.api.errors import TraceError

    if output and output.is_file() and any(os.path.isfile(path) and output.samefile(path) for path in inputs):
        raise TraceError(f"{output} is the {noun} that is being read; give -o another name")


def write(trace: Trace, output: Path, format: str, redact: bool = False) -> None:
    from zeroscope.api.trace import write_report

    if format == "trace":
        trace.save(output, redact)
    else:
        write_report(trace, output, format, redact)

"""`zeroscope report`: render a trace file, a shared page or folders of streams."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from zeroscope.api.display.console import show, terminal_style

_ENDINGS = {
    ".zeroscope.json": "trace",
    ".gz": "trace",
    ".perfetto.json": "perfetto",
    ".json": "json",
    ".md": "markdown",
    ".html": "html",
    ".svg": "svg",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="FILE|DIR", help="a trace, a shared page, or folders of streams")
    parser.add_argument(
        "-f",
        "--format",
        choices=("text", "json", "markdown", "html", "svg", "perfetto", "trace"),
        help="default: what the ending of -o implies, else text; `trace` writes a trace file",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output")
    parser.add_argument("--redact", action="store_true", help="leave out source and output too")
    parser.add_argument("--run", metavar="ID", help="where the folders hold several runs: one's id, or `latest`")


def execute(arguments: Namespace) -> int:
    from zeroscope.api.errors import TraceError
    from zeroscope.api.trace import load, write_report

    output: Path | None = arguments.output
    implied = (format for ending, format in _ENDINGS.items() if output and output.name.lower().endswith(ending))
    format = arguments.format or next(implied, "text")
    if output is None and format == "trace":
        raise TraceError("--format trace writes a file; name it with -o NAME.zeroscope.json.gz")
    if output and output.is_file() and any(os.path.isfile(path) and output.samefile(path) for path in arguments.paths):
        raise TraceError(f"{output} is the trace that is being read; give -o another name")
    trace = load(*arguments.paths, run=arguments.run)
    if output is None:
        color, width = terminal_style()
        show(trace.report(format, arguments.redact, color=color, width=width))
    elif format == "trace":
        trace.save(output, arguments.redact)
    else:
        write_report(trace, output, format, arguments.redact)
    return 0

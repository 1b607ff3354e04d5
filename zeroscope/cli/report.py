"""`zeroscope report`: render a trace file, a shared page, or folders of streams, stacks or flight-recorder dumps."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from zeroscope.api.display.console import show, terminal_style
from zeroscope.cli.output import implied_format, refuse_to_overwrite, write


def configure(parser: ArgumentParser) -> None:
    help = "a trace or a shared page; or folders from `record`, from `attach`, or of PyTorch's flight recorder"
    parser.add_argument("paths", nargs="+", metavar="FILE|DIR", help=help)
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
    from zeroscope.api.trace import load

    output: Path | None = arguments.output
    format = arguments.format or (implied_format(output) if output else None) or "text"
    if output is None and format == "trace":
        raise TraceError("--format trace writes a file; name it with -o NAME.zeroscope.json.gz")
    refuse_to_overwrite(output, arguments.paths, "trace")
    trace = load(*arguments.paths, run=arguments.run)
    if output is None:
        color, width = terminal_style()
        show(trace.report(format, arguments.redact, color=color, width=width))
    else:
        write(trace, output, format, arguments.redact)
    return 0

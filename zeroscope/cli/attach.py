"""`zeroscope attach`: say where the ranks of a running job stand."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "On several nodes: srun --overlap --jobid JOB zeroscope attach -o stacks; zeroscope report stacks"
    add = parser.add_argument
    add("pids", nargs="*", type=int, metavar="PID", help="the launcher or the ranks (default: your ranks here)")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE|DIR",
        help="also save the trace or a report, as `report -o` does; or only add this node's stacks to a folder",
    )
    add(
        "--seconds",
        type=float,
        default=10.0,
        metavar="S",
        help="how long to sample ranks that stand still (default: 10)",
    )


def execute(arguments: Namespace) -> int:
    from zeroscope.api.attach import attach, save_for_merging
    from zeroscope.api.display.console import show, terminal_style
    from zeroscope.cli.output import implied_format, write
    from zeroscope.formatting import ranks_text

    output: Path | None = arguments.output
    format = implied_format(output) if output is not None and not output.is_dir() else None
    if output is not None and format is None:
        output.mkdir(parents=True, exist_ok=True)
    trace = attach(arguments.pids, arguments.seconds)
    if output is not None and format is None:
        save_for_merging(trace, output)
        ranks = ranks_text(rank.rank for rank in trace.run.ranks)
        show(f"zeroscope: saved the stacks of {ranks}. Next: zeroscope report {shlex.quote(str(output))}\n")
        return 0
    color, width = terminal_style()
    show(trace.report(color=color, width=width))
    if output is not None and format is not None:
        write(trace, output, format)
    return 0

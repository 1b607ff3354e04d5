"""`zeroscope run`: start ranks on this machine, pass their output through, and report."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from zeroscope.api.options import add_program, add_run_options


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope run [options] (SCRIPT | -m MODULE) [ARGS]"
    add_run_options(parser)
    add_program(parser)


def execute(arguments: Namespace) -> int:
    from zeroscope.api.command import run_launch_line

    return int(run_launch_line(arguments).verdict.failed)

"""`zeroscope fix`: print a patch for a program's findings, once running it has proven it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from zeroscope.api.options import add_program, add_run_options


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope fix [--write] [options] (SCRIPT | -m MODULE) [ARGS]"
    parser.add_argument("--write", action="store_true", help="apply the patch, unless a file has changed since it ran")
    add_run_options(parser, unlisted=("breaks", "keep_going", "dry", "gpu_memory"))
    add_program(parser)


def execute(arguments: Namespace) -> int:
    from zeroscope.api.fixing.command import fix_in_terminal

    return 0 if fix_in_terminal(arguments) else 1

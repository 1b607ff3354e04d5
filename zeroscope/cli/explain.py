"""`zeroscope explain`: what a kind of finding means, or what may have caused an error message."""

from __future__ import annotations

import sys
from argparse import REMAINDER, ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope explain [KIND | MESSAGE | -]"
    help = "a kind, such as unguarded-read; an error message or a traceback; or - to read one from standard input"
    parser.add_argument("words", nargs=REMAINDER, metavar="KIND|MESSAGE|-", help=help)


def execute(arguments: Namespace) -> int:
    from zeroscope.api.display.console import show, terminal_style
    from zeroscope.api.errors import LaunchError
    from zeroscope.api.explain import explain

    text = " ".join(arguments.words)
    if text == "-" and not (text := sys.stdin.buffer.read().decode(errors="replace").strip()):
        raise LaunchError("standard input is empty; pipe an error message or a traceback into `zeroscope explain -`")
    show(explain(text, *terminal_style()))
    return 0

"""`zeroscope compare`: how run B differs from run A."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from zeroscope.api.display.console import show, terminal_style


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="a trace, a shared page or a folder of streams")
    parser.add_argument("second", metavar="B", help="another")
    parser.add_argument("-f", "--format", choices=("text", "json"), default="text")


def execute(arguments: Namespace) -> int:
    from zeroscope.api.trace import load

    color, width = terminal_style()
    show(load(arguments.first).compare(load(arguments.second)).report(arguments.format, color=color, width=width))
    return 0

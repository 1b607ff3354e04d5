"""`zeroscope doctor`: check this installation, and say how to mend what is wrong."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Exits 1 when something stops zeroscope from running ranks, else 0."


def execute(arguments: Namespace) -> int:
    from zeroscope.api.display.console import show, terminal_style
    from zeroscope.api.doctor import examine

    broken = False
    for check in examine():
        show(check.render(*terminal_style()))
        broken |= check.status == "error"
    return int(broken)

"""`zeroscope doctor`: check this installation, and say how to mend what is wrong."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from zeroscope.cli.report import show, terminal_style


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "Exits 1 when something stops zeroscope from running ranks, else 0."


def execute(arguments: Namespace) -> int:
    from zeroscope.api.doctor import examine
    from zeroscope.report.terminal import Styler

    styler, broken = Styler(*terminal_style()), False
    for check in examine():
        style = "good" if check.status == "ok" else check.status
        lines = styler.hang(f"{check.status:<8}{check.subject:<14}", check.found, style)
        lines += styler.hang(f"{'to mend: ':>22}", check.cure, "dim") if check.cure else []
        show("\n".join(lines) + "\n")
        broken |= check.status == "error"
    return int(broken)

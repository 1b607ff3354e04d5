"""A fix as the command line makes it."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from zeroscope.api.command import interrupt_on_signals, take_variables
from zeroscope.api.display.console import show, takes_color, terminal_style, write
from zeroscope.api.options import options_from, output_from, program_from
from zeroscope.launch.forkserver.pool import SERVERS
from zeroscope.launch.plan import make_plan
from zeroscope.launch.program.targets import Program
from zeroscope.report.pieces.terminal import Styler


def _say(text: str) -> None:
    write(sys.stderr, Styler(takes_color(sys.stderr), 100).paint(f"zeroscope: {text}", "dim") + "\n")


def fix_in_terminal(arguments: Namespace) -> bool:
    """Returns whether there is a patch, or nothing to fix."""
    variables, output = take_variables(arguments), output_from(arguments)
    plan = replace(make_plan(program_from(arguments), options_from(arguments)), variables=variables)
    if not plan.options.cold:
        SERVERS.prepare(plan.environment, plan.needs, plan.placement.ranks)

    # Only now, so that these imports and the fork server's are made at the same time.
    from zeroscope.api.fixing.fix import find_fix
    from zeroscope.api.run import write as write_trace
    from zeroscope.report import text
    from zeroscope.trace.edits import FixOutcome

    interrupt_on_signals()
    fix = find_fix(plan, _say)
    write(sys.stderr, "\n")
    try:
        show(text.render(fix.trace.run, fix.trace.verdict, *terminal_style()))
        if fix.texts:
            show(
                f"\nWrote {', '.join(fix.write())}\n"
                if arguments.write
                else "\nNo file was changed. --write applies it.\n"
            )
    finally:
        if output is not None:
            write_trace(fix.trace, output)
    return fix.outcome is not FixOutcome.DECLINED


def show_fix(program: Program, arguments: Namespace, output: Path | None, typed: str) -> None:
    """After a program's report: its patch, which `output` then has too."""
    from zeroscope.api.fixing.fix import find_fix
    from zeroscope.api.run import write as write_trace
    from zeroscope.report.pieces import patch

    options = options_from(arguments)
    if options.breaks or options.keep_going or options.verify or options.dry:
        return
    show("\nNow `zeroscope fix`, on the same program.\n\n")
    fix = find_fix(make_plan(program, options, typed))
    show(patch.render(fix.patch, *terminal_style()))
    if output is not None:
        write_trace(fix.trace, output)

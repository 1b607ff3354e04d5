"""Makes one run for the command line, with a prompt at each pause."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from zeroscope.api.display.console import show, terminal_style
from zeroscope.api.options import options_from, output_from, program_from
from zeroscope.launch.forkserver.pool import SERVERS
from zeroscope.launch.plan import Plan, make_plan
from zeroscope.launch.program.targets import Program
from zeroscope.simulate.launchers.prefixes import split_prefixes

if TYPE_CHECKING:
    from zeroscope.api.display.screen import Screen
    from zeroscope.api.trace import Trace


def interrupt_on_signals() -> None:
    """Treat SIGTERM and SIGHUP like Ctrl-C, unless they are ignored, as under `nohup`."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def take_variables(arguments: Namespace) -> tuple[str, ...]:
    """The launch line's variables are set in this process, as they may decide where the ranks run."""
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    variables, arguments.words = ([], words) if arguments.module else split_prefixes(words)
    os.environ.update(word.partition("=")[::2] for word in variables)
    return tuple(variables)


def run_launch_line(arguments: Namespace) -> Trace:
    variables = take_variables(arguments)
    return run_in_terminal(program_from(arguments), arguments, output_from(arguments), variables=variables)


def _run_with_prompts(plan: Plan, screen: Screen) -> Trace:
    from zeroscope.api.follow import follow
    from zeroscope.api.trace import Trace
    from zeroscope.launch.supervisor.supervisor import Stage, Supervisor

    prompts = bool(plan.options.breaks) or plan.needs.pauses
    attended = prompts or (sys.stdin is not None and sys.stdin.isatty())
    supervisor = Supervisor(plan, attended, keyboard=not prompts)
    follow(supervisor, screen)
    if supervisor.stage is Stage.PAUSED:
        from zeroscope.api.live import Live
        from zeroscope.api.prompt import Prompt

        Prompt(Live(supervisor, screen)).converse()
    return Trace(supervisor.snapshot())


def run_in_terminal(
    program: Program, arguments: Namespace, output: Path | None, typed: str = "", variables: tuple[str, ...] = ()
) -> Trace:
    """Run, with a prompt at each pause, then print the report and write `output`."""

    plan = replace(make_plan(program, options_from(arguments), typed), variables=variables)
    SERVERS.learning = False
    if not plan.options.cold:
        SERVERS.prepare(plan.environment, plan.needs, plan.processes)

    # Only now, so that these imports and the fork server's are made at the same time.
    from zeroscope.api.display.screen import Terminal
    from zeroscope.api.run import write
    from zeroscope.api.several_runs import run_several
    from zeroscope.report import text

    interrupt_on_signals()
    screen = Terminal(arguments.chatter)
    trace = run_several(plan, screen) if plan.options.runs_several else _run_with_prompts(plan, screen)
    try:
        show(("\n" if trace.run.output else "") + text.render(trace.run, trace.verdict, *terminal_style()))
    finally:
        if output is not None:
            write(trace, output)
    return trace

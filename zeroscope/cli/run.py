"""`zeroscope run`: start ranks on this machine, pass their output through, and report."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from zeroscope.api.options import add_program, add_run_options, options_from, output_from, program_from

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from zeroscope.api.trace import Trace
    from zeroscope.launch.program.targets import Program


def configure(parser: ArgumentParser) -> None:
    parser.usage = "zeroscope run [options] (SCRIPT | -m MODULE) [ARGS]"
    add_run_options(parser)
    add_program(parser)


def launch(program: Program, arguments: Namespace, output: Path | None, typed: str = "") -> Trace:
    """Run, with a prompt at each pause, then print the report and write `output`."""
    import signal

    from zeroscope.launch.forkserver.pool import SERVERS
    from zeroscope.launch.plan import make_plan

    plan = make_plan(program, options_from(arguments), typed)
    SERVERS.learning = False
    if not plan.options.cold:
        SERVERS.prepare(plan.environment, plan.needs, plan.placement.ranks)

    from zeroscope.api.display.screen import Terminal
    from zeroscope.api.run import follow, write
    from zeroscope.api.trace import Trace
    from zeroscope.cli.report import show, terminal_style
    from zeroscope.launch.supervisor.supervisor import Stage, Supervisor
    from zeroscope.report import text

    # A scheduler's or `timeout`'s signal ends the run as Ctrl-C does, with its report.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prompts = bool(plan.options.breaks) or plan.needs.pauses
    attended = prompts or (sys.stdin is not None and sys.stdin.isatty())
    supervisor = Supervisor(plan, attended, keyboard=not prompts)
    screen = Terminal(arguments.chatter)
    follow(supervisor, screen)
    if supervisor.stage is Stage.PAUSED:
        from zeroscope.api.display.prompt import Prompt
        from zeroscope.api.live import Live

        Prompt(Live(supervisor, screen)).converse()
    trace = Trace(supervisor.snapshot())
    try:
        show(("\n" if trace.run.output else "") + text.render(trace.run, trace.verdict, *terminal_style()))
    finally:
        if output is not None:
            write(trace, output)
    return trace


def execute(arguments: Namespace) -> int:
    return int(launch(program_from(arguments), arguments, output_from(arguments)).verdict.failed)

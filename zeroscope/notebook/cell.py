"""What `%%zeroscope` and `%zeroscope` do."""

from __future__ import annotations

import contextlib
import keyword
import shlex
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from zeroscope.api import shell as shells
from zeroscope.api.display.screen import Screen
from zeroscope.api.errors import LaunchError, LiveError, TraceError
from zeroscope.api.kernel.cells import CellRuns
from zeroscope.api.kernel.held import HELD, Conclude, Held
from zeroscope.api.live import Live
from zeroscope.api.options import add_run_options, options_from, output_from
from zeroscope.api.run import screen_here, write
from zeroscope.api.trace import Trace

_RUNS = CellRuns()
_LINE_USAGE = "%zeroscope list | show NAME | stop NAME | pull NAME VARIABLE"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; `%zeroscope --help` lists the options")


def _parser() -> ArgumentParser:
    usage = f"%%%%zeroscope [options]\n       %{_LINE_USAGE}"
    parser = _Parser("zeroscope", usage=usage, add_help=False, allow_abbrev=False)
    add_run_options(parser)
    parser.add_argument("--as", dest="name", metavar="NAME", help="bind the Trace to NAME; while paused, the live run")
    parser.add_argument("--session", metavar="NAME", help="keep the ranks and their variables for later cells")
    parser.add_argument("--fix", action="store_true", help="find a patch for the findings, and prove it by running it")
    parser.add_argument("--unfiltered", action="store_true", help="save the printed output whole, secrets included")
    return parser


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"cannot read {line!r}: {error}") from None


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """IPython shows a `UsageError` as one line, with none of our frames."""
    try:
        yield
    except (LaunchError, LiveError, TraceError, OSError) as error:
        raise UsageError(str(error)) from None


def _show_panel(held: Held, screen: Screen | None = None, conclude: Conclude | None = None, notice: str = "") -> None:
    """Without `screen` and `conclude`, it is a run of `zeroscope.debug`, or one whose panel exists."""
    from zeroscope.api.display.cell_screen import CellScreen
    from zeroscope.notebook.panel import Panel

    if held.panel is not None:
        return held.panel.show(notice)
    screen = screen if isinstance(screen, CellScreen) else CellScreen()
    screen.watch(held.live.supervisor)
    held.panel = Panel(held.name, held.live, screen, conclude or (lambda show: show(held.live.trace)))


def _deliver(shell: Any, trace: Trace, name: str | None, output: Path | None) -> None:
    if name:
        shell.user_ns[name] = trace
    display(trace)
    if output is not None:
        write(trace, output)


def run_cell(shell: Any, line: str, body: str) -> None:
    arguments = _parser().parse_args(_split(line))
    if arguments.name is not None and (not arguments.name.isidentifier() or keyword.iskeyword(arguments.name)):
        raise UsageError(f"--as takes the name of a variable, not {arguments.name!r}")
    with _plain_errors():
        output, screen = output_from(arguments), screen_here(False, arguments.chatter, arguments.unfiltered)
        name = shells.running_cell(body)
        if held := HELD.unfinished_in_this_cell(arguments.session):
            notice = (
                f"Not run again, as session {held.name} is still in this cell's last run. Finish or stop that first."
            )
            return _show_panel(held, notice=notice)
        # An empty line stands for the magic's own, so that line numbers are the editor's.
        text, options = f"\n{body}", options_from(arguments)
        if arguments.fix:
            if arguments.session is not None:
                raise UsageError("--fix runs the cell several times from its start, so it cannot go with --session")
            _deliver(shell, _RUNS.fix(shell, name, text, options).trace, arguments.name, output)
            return
        if options.runs_several and arguments.session is None:
            _deliver(shell, _RUNS.run_several(shell, name, text, options, screen), arguments.name, output)
            return
        live = _RUNS.start(shell, name, text, options, arguments.session, screen)
        if arguments.name:
            shell.user_ns[arguments.name] = live

        def conclude(show: Callable[[Trace], object]) -> None:
            trace = live.trace
            if arguments.name and shell.user_ns.get(arguments.name) is live:
                shell.user_ns[arguments.name] = trace
            if loss := _RUNS.loss(arguments.session):
                screen.note(f"The ranks of session {arguments.session} are gone with their variables, because {loss}.")
            show(trace)
            if output is not None:
                write(trace, output)

        if not live.paused:
            conclude(display)
        elif shells.in_notebook():
            _show_panel(HELD.add(live, arguments.session), screen, conclude)
        else:
            from zeroscope.api.prompt import Prompt

            Prompt(Live(live.supervisor, screen)).converse()
            conclude(display)


def run_line(shell: Any, line: str) -> object:
    match _split(line):
        case ["list"]:
            print("\n".join(_RUNS.listing()) or "No sessions.")
        case ["show", name]:
            with _plain_errors():
                _show_panel(_RUNS.held(name))
        case ["stop", name]:
            with _plain_errors():
                _RUNS.stop(name)
        case ["pull", name, variable] if variable.isidentifier():
            with _plain_errors():
                values = shell.user_ns[variable] = _RUNS.pull(name, variable)
            return values
        case [] | ["--help" | "-h" | "help"]:
            print(_parser().format_help(), end="")
        case _:
            raise UsageError(f"use {_LINE_USAGE}; to run a cell on ranks, start it with %%zeroscope")
    return None

"""What `%%zeroscope` and `%zeroscope` do."""

from __future__ import annotations

import contextlib
import keyword
import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from zeroscope.api import shell as shells
from zeroscope.api.display.cell_output import CellOutput
from zeroscope.api.display.screen import Screen
from zeroscope.api.errors import LaunchError, LiveError, TraceError
from zeroscope.api.kernel.cells import CellRuns
from zeroscope.api.kernel.held import HELD, Conclude, Held
from zeroscope.api.kernel.typed_cell import TypedCell
from zeroscope.api.live import Live
from zeroscope.api.options import add_run_options, options_from, output_from
from zeroscope.api.run import screen_here, write
from zeroscope.api.trace import Trace

_RUNS = CellRuns()
_LINE_USAGE = "%zeroscope list | show NAME | stop NAME | pull NAME EXPRESSION"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ", and the cell's own arguments go after `--`" * message.startswith("unrecognized arguments")
        raise UsageError(f"{message}; `%zeroscope --help` lists the options{hint}")


def _parser() -> ArgumentParser:
    usage = f"%%%%zeroscope [options] [-- ARGS]\n       %{_LINE_USAGE}"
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
        return held.show(notice)
    screen = screen if isinstance(screen, CellScreen) else CellScreen()
    screen.watch(held.live.supervisor)
    held.panel = Panel(held, screen, conclude or (lambda show: show(held.live.trace)))


def _show_report(trace: Trace) -> None:
    CellOutput().draw(trace) if shells.in_notebook() else display(trace)


def _parse(line: str) -> tuple[Namespace, tuple[str, ...]]:
    """The options, and the cell's own arguments."""
    words = _split(line)
    end = words.index("--") if "--" in words else len(words)
    arguments = _parser().parse_args(words[:end])
    if arguments.name is not None and (not arguments.name.isidentifier() or keyword.iskeyword(arguments.name)):
        raise UsageError(f"--as takes the name of a variable, not {arguments.name!r}")
    if arguments.fix and arguments.session is not None:
        raise UsageError("--fix runs the cell several times from its start, so it cannot go with --session")
    return arguments, tuple(words[end + 1 :])


def run_cell(shell: Any, line: str, body: str) -> None:
    arguments, words = _parse(line)
    with _plain_errors():
        output, screen = output_from(arguments), screen_here(False, arguments.chatter, arguments.unfiltered)
        if held := HELD.unfinished_in_this_cell(arguments.session):
            notice = (
                f"Not run again, as session {held.name} is still in this cell's last run. Finish or stop that first."
            )
            return _show_panel(held, notice=notice)
        HELD.release_earlier_runs(arguments.session)
        # An empty line stands for the magic's own, so that line numbers are the editor's.
        typed = TypedCell(shells.running_cell(body), f"\n{body}", options_from(arguments), words)

        def deliver(trace: Trace, show: Callable[[Trace], object]) -> None:
            if hint := typed.hint(trace):
                screen.note(hint)
            show(trace)
            if output is not None:
                write(trace, output)

        if arguments.fix or (typed.options.runs_several and arguments.session is None):
            if (trace := (_RUNS.fix if arguments.fix else _RUNS.run_several)(shell, typed, screen)) is not None:
                if arguments.name:
                    shell.user_ns[arguments.name] = trace
                deliver(trace, _show_report)
            return
        live = _RUNS.start(shell, typed, arguments.session, screen)
        if arguments.name:
            shell.user_ns[arguments.name] = live

        def conclude(show: Callable[[Trace], object]) -> None:
            trace = live.trace
            if arguments.name and shell.user_ns.get(arguments.name) is live:
                shell.user_ns[arguments.name] = trace
            if loss := _RUNS.loss(arguments.session):
                screen.note(f"The ranks of session {arguments.session} are gone with their variables, because {loss}.")
            deliver(trace, show)

        if not live.paused:
            conclude(_show_report)
        elif shells.in_notebook():
            _show_panel(HELD.add(live, arguments.session), screen, conclude)
        else:
            from zeroscope.api.prompt import Prompt

            Prompt(Live(live.supervisor, screen)).converse()
            conclude(_show_report)


def _pull(shell: Any, name: str, expression: str) -> object:
    with _plain_errors():
        values, note = _RUNS.pull(name, expression)
    if expression.isidentifier():
        shell.user_ns[expression] = values
    if note:
        print(note)
    return values


def run_line(shell: Any, line: str) -> object:
    # IPython would expand the braces of an expression, and a shell would split it.
    if pull := re.fullmatch(r"pull\s+(\S+)\s+([^#\s].*)", line.strip()):
        variable = re.fullmatch(r"(\w+)\s*#.*", pull[2])
        return _pull(shell, shell.var_expand(pull[1]), variable[1] if variable else pull[2])
    match _split(shell.var_expand(line)):
        case ["list"]:
            print("\n".join(_RUNS.listing()) or "No sessions.")
        case ["show", name]:
            with _plain_errors():
                _show_panel(_RUNS.held(name))
        case ["stop", name]:
            with _plain_errors():
                _RUNS.stop(name)
        case [] | ["--help" | "-h" | "help"]:
            print(_parser().format_help(), end="")
        case _:
            raise UsageError(f"use {_LINE_USAGE}; to run a cell on ranks, start it with %%zeroscope")
    return None

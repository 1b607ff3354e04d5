"""What `%%zeroscope` and `%zeroscope` do."""

from __future__ import annotations

import contextlib
import keyword
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from zeroscope.api import shell as shells
from zeroscope.api.display.screen import Screen
from zeroscope.api.live import Live
from zeroscope.api.options import add_run_options, options_from, output_from
from zeroscope.api.run import follow, screen_here, write
from zeroscope.api.session import Session, describe
from zeroscope.api.trace import Trace
from zeroscope.launch.options import LaunchError, LiveError
from zeroscope.launch.plan import make_plan
from zeroscope.launch.program.cell_names import make_cell
from zeroscope.launch.supervisor.supervisor import Stage, Supervisor
from zeroscope.trace.limits import TraceError

_SESSIONS: dict[str, Session] = {}
_PAUSED: dict[str, tuple[str, Supervisor]] = {}
"""Runs outside sessions that a panel holds, by the name that `%zeroscope` gives them, with their editor's cell."""
_LINE_USAGE = "%zeroscope list | stop NAME | pull NAME VARIABLE"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; `%zeroscope --help` lists the options")


def _parser() -> ArgumentParser:
    usage = f"%%%%zeroscope [options]\n       %{_LINE_USAGE}"
    parser = _Parser("zeroscope", usage=usage, add_help=False, allow_abbrev=False)
    add_run_options(parser)
    parser.add_argument("--as", dest="name", metavar="NAME", help="bind the Trace to NAME; while paused, the live run")
    parser.add_argument("--session", metavar="NAME", help="keep the ranks and their variables for later cells")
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


def _editor_cell(shell: Any, body: str) -> str:
    """What stays the same when a cell is run again: its id, where the front end tells it."""
    request = shell.get_parent() if shells.in_notebook() else {}
    return str(request.get("metadata", {}).get("cellId", body))


def _forget_paused(editor_cell: str | None = None) -> None:
    """Running a cell again wipes its panel, so the ranks behind it would hold their memory unseen."""
    for name, (origin, supervisor) in list(_PAUSED.items()):
        if origin == editor_cell or supervisor.stage is Stage.OVER:
            supervisor.stop()
            del _PAUSED[name]


def _start(shell: Any, arguments: Namespace, name: str, text: str) -> tuple[Supervisor, Session | None]:
    options, namespace = options_from(arguments), shell.user_ns
    hidden = {name for name, value in shell.user_ns_hidden.items() if namespace.get(name) is value}
    if arguments.session is None:
        cell, _, _ = make_cell(name, text, namespace, shells.cell_name, hidden)
        return Supervisor(make_plan(cell, options), attended=True), None
    session = _SESSIONS.get(arguments.session) or Session(arguments.session)
    supervisor = session.start_cell(name, text, namespace, hidden, options)
    _SESSIONS[session.name] = session
    return supervisor, session


def run_cell(shell: Any, line: str, body: str) -> None:
    arguments = _parser().parse_args(_split(line))
    if arguments.name is not None and (not arguments.name.isidentifier() or keyword.iskeyword(arguments.name)):
        raise UsageError(f"--as takes the name of a variable, not {arguments.name!r}")
    with _plain_errors():
        output, screen = output_from(arguments), screen_here(chatter=arguments.chatter)
        name = shells.running_cell(body)
        _forget_paused(_editor_cell(shell, body))
        # An empty line stands for the magic's own, so that line numbers are the editor's.
        supervisor, session = _start(shell, arguments, name, f"\n{body}")
        follow(supervisor, screen)
        live = Live(supervisor, Screen(), session.analyze if session else Trace)
        supervisor.raise_error()
        if arguments.name:
            shell.user_ns[arguments.name] = live

        def conclude(show: Callable[[object], object]) -> None:
            trace = live.trace
            if arguments.name and shell.user_ns.get(arguments.name) is live:
                shell.user_ns[arguments.name] = trace
            show(trace)
            if session is not None and (loss := session.loss()):
                print(f"The ranks of session {session.name} are gone, because {loss}.", file=sys.stderr)
            if output is not None:
                write(trace, output)

        if supervisor.stage is not Stage.PAUSED:
            conclude(display)
        elif shells.in_notebook():
            from zeroscope.notebook.panel import Panel

            if session is None:
                _PAUSED[name.strip("<>").replace(" ", "-")] = _editor_cell(shell, body), supervisor
            Panel(live, screen, conclude).open()
        else:
            from zeroscope.api.display.prompt import Prompt

            Prompt(Live(supervisor, screen)).converse()
            conclude(display)


def _session(name: str) -> Session:
    if name not in _SESSIONS:
        raise UsageError(f"there is no session {name!r}" + (f"; there is {', '.join(_SESSIONS)}" if _SESSIONS else ""))
    return _SESSIONS[name]


def run_line(shell: Any, line: str) -> object:
    match _split(line):
        case ["list"]:
            _forget_paused()
            lines = [f"{name}: {one.describe()}" for name, one in _SESSIONS.items()]
            lines += [f"{name}: {describe(one)}, {one.stage.name.lower()}" for name, (_, one) in _PAUSED.items()]
            print("\n".join(lines) or "No sessions.")
        case ["stop", name] if name in _PAUSED:
            _PAUSED.pop(name)[1].stop()
        case ["stop", name]:
            _session(name).stop()
            del _SESSIONS[name]
        case ["pull", name, variable] if variable.isidentifier():
            if loss := _session(name).loss():
                raise UsageError(f"the ranks of session {name} are gone, because {loss}")
            with _plain_errors():
                values = shell.user_ns[variable] = _session(name).live.pull(variable)
            return values
        case [] | ["--help" | "-h" | "help"]:
            print(_parser().format_help(), end="")
        case _:
            raise UsageError(f"use {_LINE_USAGE}; to run a cell on ranks, start it with %%zeroscope")
    return None

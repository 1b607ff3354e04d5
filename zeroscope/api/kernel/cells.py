"""The runs of a notebook's cells, and those whose ranks outlive their cell: sessions, and paused runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from zeroscope.api import shell as shells
from zeroscope.api.display.screen import Screen
from zeroscope.api.fixing.cells import fix_cell, remember
from zeroscope.api.follow import follow
from zeroscope.api.kernel.held import HELD, Held
from zeroscope.api.kernel.session import Session, describe
from zeroscope.api.kernel.typed_cell import TypedCell
from zeroscope.api.live import Live
from zeroscope.api.several_runs import run_several
from zeroscope.api.trace import Trace
from zeroscope.errors import LaunchError
from zeroscope.launch.plan import Plan, make_plan
from zeroscope.launch.program.cell_names import make_cell
from zeroscope.launch.supervisor.supervisor import Supervisor


def _hidden(shell: Any) -> set[str]:
    """IPython's own names."""
    return {name for name, value in shell.user_ns_hidden.items() if shell.user_ns.get(name) is value}


def _plan(shell: Any, typed: TypedCell) -> Plan:
    cell, _, _ = make_cell(typed.name, typed.text, shell.user_ns, shells.cell_name, _hidden(shell))
    return make_plan(replace(cell, arguments=typed.arguments), typed.options)


class CellRuns:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}

    def run_several(self, shell: Any, typed: TypedCell, screen: Screen) -> Trace:
        trace = run_several(plan := _plan(shell, typed), screen)
        remember(trace.run.about.run_id, plan)
        return trace

    def fix(self, shell: Any, typed: TypedCell, screen: Screen) -> Trace | None:
        return fix_cell(_plan(shell, typed), screen)

    def start(self, shell: Any, typed: TypedCell, session_name: str | None, screen: Screen) -> Live:
        """Run a cell, and return when its ranks are at rest."""
        if session_name is None:
            live = Live(Supervisor(plan := _plan(shell, typed), attended=True), Screen(), Trace)
            remember(live.supervisor.about.run_id, plan)
        else:
            session = self._sessions.get(session_name) or Session(session_name)
            session.start_cell(typed, shell.user_ns, _hidden(shell))
            self._sessions[session_name], live = session, session.live
        follow(live.supervisor, screen)
        live.supervisor.raise_error()
        return live

    def loss(self, session_name: str | None) -> str:
        """Why a session's ranks are gone. Empty if they are alive, or if there is no such session."""
        return self._sessions[session_name].loss() if session_name in self._sessions else ""

    def _session(self, name: str) -> Session:
        if name not in self._sessions:
            others = f"; there is {', '.join(self._sessions)}" if self._sessions else ""
            raise LaunchError(f"there is no session {name!r}{others}")
        return self._sessions[name]

    def listing(self) -> list[str]:
        lines = [f"{name}: {session.describe()}" for name, session in self._sessions.items()]
        for name, held in HELD.items():
            state = "ended" if held.live.ended else held.live.supervisor.stage.name.lower()
            lines += [] if held.session else [f"{name}: {describe(held.live.supervisor)}, {state}"]
        return lines

    def held(self, name: str) -> Held:
        if name not in HELD:
            raise LaunchError(f"there is no paused run {name!r}" + (f"; there is {', '.join(HELD)}" if HELD else ""))
        return HELD[name]

    def stop(self, name: str) -> None:
        if name not in HELD or HELD[name].session:
            self._session(name).stop()
        else:
            HELD[name].live.supervisor.stop()
        HELD.forget(name)
        self._sessions.pop(name, None)

    def pull(self, name: str, expression: str) -> tuple[list[Any], str]:
        return self._session(name).pull(expression)

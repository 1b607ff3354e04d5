"""The runs of a notebook's cells, and those whose ranks outlive their cell: sessions, and paused runs."""

from __future__ import annotations

from typing import Any

from zeroscope.api import shell as shells
from zeroscope.api.display.screen import Screen
from zeroscope.api.live import Live
from zeroscope.api.run import follow
from zeroscope.api.session import Session, describe
from zeroscope.api.trace import Trace
from zeroscope.launch.options import LaunchError, Options
from zeroscope.launch.plan import make_plan
from zeroscope.launch.program.cell_names import make_cell
from zeroscope.launch.supervisor.supervisor import Stage, Supervisor


def _hidden(shell: Any) -> set[str]:
    """IPython's own names."""
    return {one for one, value in shell.user_ns_hidden.items() if shell.user_ns.get(one) is value}


class CellRuns:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._paused: dict[str, tuple[str, Supervisor]] = {}
        """Runs outside sessions that a panel holds, by their name for `%zeroscope`, with their editor's cell."""

    def verify(self, shell: Any, name: str, text: str, options: Options, screen: Screen) -> Trace:
        from zeroscope.api.verify import verify

        cell, _, _ = make_cell(name, text, shell.user_ns, shells.cell_name, _hidden(shell))
        return verify(make_plan(cell, options), screen)

    def start(
        self, shell: Any, name: str, text: str, options: Options, session_name: str | None, screen: Screen
    ) -> Live:
        """Run a cell, and return when its ranks are at rest."""
        namespace, hidden = shell.user_ns, _hidden(shell)
        if session_name is None:
            cell, _, _ = make_cell(name, text, namespace, shells.cell_name, hidden)
            live = Live(Supervisor(make_plan(cell, options), attended=True), Screen(), Trace)
        else:
            session = self._sessions.get(session_name) or Session(session_name)
            session.start_cell(name, text, namespace, hidden, options)
            self._sessions[session_name], live = session, session.live
        follow(live.supervisor, screen)
        live.supervisor.raise_error()
        return live

    def hold(self, name: str, editor_cell: str, live: Live) -> None:
        self._paused[name.strip("<>").replace(" ", "-")] = editor_cell, live.supervisor

    def release(self, editor_cell: str | None = None) -> None:
        """Running a cell again wipes its panel, so the ranks behind it would hold their memory unseen."""
        for name, (origin, supervisor) in list(self._paused.items()):
            if origin == editor_cell or supervisor.stage is Stage.OVER:
                supervisor.stop()
                del self._paused[name]

    def loss(self, session_name: str | None) -> str:
        """Why a session's ranks are gone; empty while they are there, and for no session."""
        return self._sessions[session_name].loss() if session_name in self._sessions else ""

    def _session(self, name: str) -> Session:
        if name not in self._sessions:
            others = f"; there is {', '.join(self._sessions)}" if self._sessions else ""
            raise LaunchError(f"there is no session {name!r}{others}")
        return self._sessions[name]

    def listing(self) -> list[str]:
        self.release()
        lines = [f"{name}: {one.describe()}" for name, one in self._sessions.items()]
        return lines + [f"{name}: {describe(one)}, {one.stage.name.lower()}" for name, (_, one) in self._paused.items()]

    def stop(self, name: str) -> None:
        if name in self._paused:
            self._paused.pop(name)[1].stop()
        else:
            self._session(name).stop()
            del self._sessions[name]

    def pull(self, name: str, variable: str) -> object:
        if loss := self._session(name).loss():
            raise LaunchError(f"the ranks of session {name} are gone, because {loss}")
        return self._session(name).live.pull(variable)

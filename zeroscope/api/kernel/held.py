"""Keeps a notebook's paused runs, which outlive their cell, so that the user can always reach them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from zeroscope.api import shell
from zeroscope.api.live import Live
from zeroscope.api.trace import Trace

_MOST_ENDED = 8
Conclude = Callable[[Callable[[Trace], object]], object]
"""Called when the program has ended, with a function that shows its report in the cell."""


class Panel(Protocol):
    def show(self, notice: str) -> None: ...

    def wait_if_ended(self) -> None: ...


@dataclass
class Held:
    name: str
    live: Live
    session: bool
    cell: str
    request: str
    panel: Panel | None = None

    def show(self, notice: str) -> None:
        """Its panel, in the running cell."""
        assert self.panel is not None
        cell, request = shell.editor_cell()
        self.request = request if cell == self.cell else self.request
        self.panel.show(notice)


class HeldRuns(dict[str, Held]):
    """Paused runs by name. A run that has ended is kept for a while, because its report may not have been seen."""

    def add(self, live: Live, session: str | None = None) -> Held:
        stem = f"cell-{shell.running_number()}"
        names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
        name = session or next(candidate for candidate in names if candidate not in self)
        for old in [old for old, held in self.items() if held.live.ended][:-_MOST_ENDED]:
            self.forget(old)
        self[name] = Held(name, live, session is not None, *shell.editor_cell())
        shell.when_interrupted_idle(self._interrupt_all)
        shell.on_each("post_run_cell", self._after_cell)
        return self[name]

    def _interrupt_all(self) -> None:
        for held in list(self.values()):
            held.live.give_up.set()
            held.live.supervisor.pause()

    def _after_cell(self, _: object) -> None:
        """Whatever the cell has run this time, that has cleared its panel."""
        for name, held in self._earlier_in_this_cell():
            if held.panel is not None and not held.session:
                held.live.supervisor.stop()
                self.forget(name)
            elif held.panel is not None and not held.live.ended:
                held.show(f"Session {name} is still in this cell's last run. Finish or stop that first.")

    def _earlier_in_this_cell(self) -> list[tuple[str, Held]]:
        cell, request = shell.editor_cell()
        return [(name, held) for name, held in self.items() if held.cell == cell and held.request != request]

    def forget(self, name: str) -> None:
        if (held := self.pop(name, None)) is not None and held.panel is not None:
            held.panel.wait_if_ended()

    def unfinished_in_this_cell(self, session: str | None) -> Held | None:
        """The session's paused run, if this cell started it. Ending it would lose all of the session's variables."""
        held = self.get(session or "")
        return held if held and not held.live.ended and held.cell == shell.editor_cell()[0] else None

    def release_earlier_runs(self, session: str | None = None) -> None:
        """Stop this cell's earlier runs. Running a cell again removes their panel, so nobody could stop them later."""
        for name, held in self._earlier_in_this_cell():
            if not held.session:
                held.live.supervisor.stop()
                self.forget(name)
        if session is not None and session in self and self[session].live.ended:
            self.forget(session)


HELD = HeldRuns()

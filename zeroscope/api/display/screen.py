"""Shows a run's output and status as it goes: in a terminal, or nowhere."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TextIO

from rich.cells import set_cell_size

from zeroscope.api.display.console import is_terminal, takes_color, write
from zeroscope.formatting import counted, ranks_text
from zeroscope.launch.supervisor.progress import Status
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.report.pieces.terminal import visible
from zeroscope.trace.run import Line

_NOTICE_SECONDS = 10.0


def label(ranks: Sequence[int]) -> str:
    """`[0]`, or `[0-3]`."""
    return f"[{ranks_text(ranks).partition(' ')[2].replace(' ', '')}]"


def status_lines(status: Status) -> list[str]:
    return [status.headline, *(f"{delay} ({status.seconds:.0f} s)" for delay in status.delays)]


class Screen:
    """The base class, which shows nothing."""

    _supervisor: Supervisor | None = None

    def watch(self, supervisor: Supervisor) -> None:
        """Set the run whose output will be shown."""
        self._supervisor = supervisor

    def _missed(self) -> list[str]:
        return self._supervisor.pauses.missed() if self._supervisor else []

    def note(self, sentence: str) -> None:
        """Show a message of zeroscope's own, below the program's output."""

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        """`lines` are new, and final."""

    def rest(self, whole: Sequence[Line]) -> None:
        """The ranks have paused or ended, so the status goes. `whole` is all of the output so far."""


class StatusOnly(Screen):
    """For a further run of a program whose output has been `shown`. Only its progress appears, under its `name`."""

    def __init__(
        self, screen: Screen, name: str, shown: Sequence[Line], on_update: Callable[[], object] = lambda: None
    ) -> None:
        self._screen, self._name, self._shown, self._on_update = screen, name, shown, on_update

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        self._on_update()
        self._screen.update((), (), replace(status, headline=f"{self._name}: {status.headline}"))

    def rest(self, whole: Sequence[Line]) -> None:
        self._screen.rest(self._shown)


class Terminal(Screen):
    """Lines go to the stream that they were printed on. The status is redrawn below them on standard error."""

    def __init__(self, chatter: bool = False) -> None:
        self._chatter = chatter
        self._folded = 0
        self._footer: list[str] = []
        self._noted: set[str] = set()
        self._notice_at = _NOTICE_SECONDS

    def _dim(self, stream: TextIO, text: str) -> str:
        return f"\x1b[2m{text}\x1b[0m" if takes_color(stream) else text

    def _erase(self) -> None:
        if self._footer:
            write(sys.stderr, f"\x1b[{len(self._footer)}F\x1b[J")
            self._footer = []

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        shown = [line for line in lines if self._chatter or not line.chatter]
        self._folded += len(lines) - len(shown)
        footer = [f"{label(line.ranks)} {line.text}" for line in unfinished] + status_lines(status)
        if shown or footer != self._footer:
            self._erase()
        for line in shown:
            stream = sys.stderr if line.error else sys.stdout
            write(stream, f"{self._dim(stream, label(line.ranks))} {line.text}\n")
        if not is_terminal(sys.stderr):
            # A log cannot be redrawn, so one delay is told ever more rarely.
            if not status.delays:
                self._notice_at = _NOTICE_SECONDS
            elif status.seconds >= self._notice_at:
                self._notice_at = 4 * status.seconds
                write(sys.stderr, "".join(f"zeroscope: {visible(text)}\n" for text in status_lines(status)[1:]))
        elif not self._footer:
            # No line may wrap, or erasing would miss a part of it.
            width = shutil.get_terminal_size().columns - 1
            rows = [set_cell_size(visible(text), width).rstrip() for text in footer]
            write(sys.stderr, "".join(f"{self._dim(sys.stderr, row)}\n" for row in rows))
            self._footer = footer

    def rest(self, whole: Sequence[Line]) -> None:
        self._erase()
        if self._folded:
            note = f"({counted(self._folded, 'line')} of library chatter folded away; --chatter shows them)"
            write(sys.stderr, f"{self._dim(sys.stderr, note)}\n")
            self._folded = 0
        for sentence in self._missed():
            self.note(sentence)

    def note(self, sentence: str) -> None:
        if sentence not in self._noted:
            self._noted.add(sentence)
            write(sys.stderr, f"zeroscope: {visible(sentence)}\n")

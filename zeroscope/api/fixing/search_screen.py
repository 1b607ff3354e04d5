"""Shows a search for a patch: the output of the program as it is, and below it the search's stage and time."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from zeroscope.api.display.screen import Screen
from zeroscope.launch.supervisor.progress import Status
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.run import Line


class SearchScreen(Screen):
    def __init__(self, screen: Screen) -> None:
        self._screen, self._began = screen, time.monotonic()
        self._stages: list[str] = []
        self._output: Sequence[Line] = ()

    @property
    def _is_original(self) -> bool:
        return len(self._stages) <= 1

    def say(self, stage: str) -> None:
        self._stages.append(stage[:1].upper() + stage[1:])

    def watch(self, supervisor: Supervisor) -> None:
        if self._is_original:
            self._screen.watch(supervisor)

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        headline = f"{self._stages[-1]} ({time.monotonic() - self._began:.0f} s in all)\n{status.headline}"
        shown = (lines, unfinished) if self._is_original else ((), ())
        self._screen.update(*shown, replace(status, headline=headline))

    def rest(self, whole: Sequence[Line]) -> None:
        if self._is_original:
            self._output = whole

    def close(self) -> None:
        self._screen.rest(self._output)

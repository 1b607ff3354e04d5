"""Puts the panel's questions to the ranks, one at a time and on a thread of their own."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from zeroscope.api.errors import LiveError
from zeroscope.api.live import Live
from zeroscope.notebook import cards


class Questions:
    def __init__(self, live: Live, busy_changed: Callable[[], None]) -> None:
        self._supervisor, self._busy_changed = live.supervisor, busy_changed
        self._worker = ThreadPoolExecutor(1, "zeroscope questions")
        self._holding: set[object] = set()

    @property
    def busy(self) -> bool:
        """The ranks are not to move until a question has its answer."""
        return bool(self._holding)

    def ask(self, make: Callable[[], str], show: Callable[[str], object], hold: bool = False) -> None:
        """`make` gives HTML, which is shown only under the pause in which it was asked for."""
        pause = self._supervisor.changes

        def answer() -> None:
            try:
                try:
                    text = make() if pause == self._supervisor.changes else ""
                except LiveError as error:
                    text = cards.problem(str(error))
                if pause == self._supervisor.changes:
                    show(text)
            finally:
                if hold:
                    self._holding.remove(answer)
                    self._busy_changed()

        if hold:
            self._holding.add(answer)
            self._busy_changed()
        self._worker.submit(answer)

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

"""The launcher's side of a pause: it halts all ranks, sends them questions, and resumes them."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterable
from typing import Any

from zeroscope.launch.process.messages import Abandon, Answer, Ask, Halt, Missed, Paused, Resume
from zeroscope.launch.supervisor.progress import Progress
from zeroscope.launch.supervisor.termination import Termination
from zeroscope.launch.supervisor.workers import Workers

CATCH_UP_SECONDS = 2.0
"""Ranks that run the same code get this long to reach the same breakpoint, before they are halted where they are."""
HALT_SECONDS = 1.0


class Pauses:
    def __init__(self, workers: Workers, changed: threading.Condition) -> None:
        self._crew, self._changed = workers, changed
        self._since: float | None = None
        self._halted: float | None = None
        self._numbers = itertools.count()
        self._answers: dict[int, dict[int, Answer]] = {}
        self._missed: dict[int, dict[str, str]] = {}

    @property
    def active(self) -> bool:
        return self._since is not None and any(rank.running for rank in self._crew.ranks)

    def receive(self, rank: Progress, message: object) -> None:
        if isinstance(message, Answer) and message.number in self._answers:
            self._answers[message.number][rank.rank] = message
            self._changed.notify_all()
        elif isinstance(message, Missed):
            self._missed[rank.rank] = message.breaks
        # A halt that was overtaken by the order to resume has been undone by it.
        elif isinstance(message, Paused) and (self._since is not None or not message.halted):
            rank.paused = message
            self._since = self._since or time.monotonic()

    def missed(self) -> list[str]:
        """Once all ranks have ended their program: a sentence for each breakpoint at which none of them paused."""
        with self._changed:
            if not all(rank.ended for rank in self._crew.ranks):
                return []
            first, *others = (self._missed.get(rank.rank, {}) for rank in self._crew.ranks)
        everywhere = [spec for spec in first if all(spec in other for other in others)]
        return [f"The breakpoint {spec} never paused the run: {first[spec]}" for spec in everywhere]

    def halt(self, reason: str, asked: bool = False) -> None:
        """Have every rank pause at its next event."""
        with self._changed:
            self._halted = time.monotonic()
            self._since = self._since or self._halted
            for rank in self._crew.ranks:
                if rank.running and rank.paused is None:
                    self._crew.tell(rank, Halt(reason, asked))

    def settle(self, now: float, termination: Termination) -> bool:
        """Whether every rank has paused or ended, or the time to wait for them is up."""
        assert self._since is not None
        moving = [rank for rank in self._crew.ranks if rank.running and not rank.paused]
        at_rest = all(termination.blocked(rank, now) for rank in moving)
        if self._halted is None and (at_rest or now - self._since >= CATCH_UP_SECONDS):
            self.halt("another rank paused")
        return at_rest or (self._halted is not None and now - self._halted >= HALT_SECONDS)

    def resume(self, how: str) -> float:
        """Returns for how long the run was paused."""
        seconds = time.monotonic() - self._since if self._since else 0.0
        for rank in self._crew.ranks:
            self._crew.tell(rank, Resume(how, seen=rank.paused is not None))
        self.forget()
        return seconds

    def forget(self) -> None:
        """Forget the pause: every rank counts as running again."""
        self._since = self._halted = None
        for rank in self._crew.ranks:
            rank.paused, rank.moved = None, time.monotonic()

    def ask(self, ranks: Iterable[Progress], question: str, *arguments: Any) -> int:
        """Put one of `zeroscope.launch.debug.queries` to these ranks. Returns the number to collect answers by."""
        with self._changed:
            number = next(self._numbers)
            self._answers[number] = {}
            for rank in ranks:
                self._crew.tell(rank, Ask(number, question, arguments))
            return number

    def answered(self, number: int, ranks: list[Progress], seconds: float) -> bool:
        def done() -> bool:
            return all(rank.rank in self._answers[number] or rank.exited for rank in ranks)

        with self._changed:
            return self._changed.wait_for(done, seconds)

    def abandon(self, number: int, ranks: list[Progress]) -> None:
        """Interrupt the ranks that have not answered yet. Each replies with where it was."""
        with self._changed:
            for rank in ranks:
                if rank.rank not in self._answers[number]:
                    self._crew.tell(rank, Abandon(number))

    def collect(self, number: int) -> dict[int, Answer]:
        with self._changed:
            return self._answers.pop(number)

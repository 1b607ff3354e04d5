"""Waits that a GPU does on a rank's behalf.

NCCL makes a stream wait for a collective and lets the host run on, to block at some later line. So a mark is put on
that stream, and the watchdog asks a stalled rank's marks whether the stream has passed them. Nothing is synchronised.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from zeroscope.capture.journal import Journal
from zeroscope.trace.catalog import GroupId, StackId
from zeroscope.trace.events import Kind

Passed = Callable[[], bool]


class Ticket(NamedTuple):
    number: int
    detail: int
    stack: StackId


def is_capturing() -> bool:
    """Inside the capture of a CUDA graph nothing runs, and to ask whether an event has passed is an error."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def mark_stream() -> Passed:
    event, device = torch.cuda.Event(), torch.cuda.current_device()
    event.record()

    def passed() -> bool:
        torch.cuda.set_device(device)  # or the watchdog's thread would make a context on the first GPU
        return bool(event.query())

    return passed


class DeviceWaits:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._marks: dict[GroupId, tuple[Passed, Ticket]] = {}
        self._announced: Ticket | None = None
        self.issuing: Ticket | None = None
        """The collective whose call is running. NCCL blocks there in a group's first one, to connect."""

    def follow(self, group: GroupId, ticket: Ticket) -> None:
        """The current stream has just been made to wait for this collective."""
        if is_capturing():
            self._marks.clear()
        else:
            self._marks[group] = (mark_stream(), ticket)

    def tell(self, stalled: bool) -> None:
        """On the watchdog's thread: record the start and the end of a wait."""
        pending: list[Ticket] = []
        if stalled:
            pending += filter(None, [self.issuing])
            pending += [ticket for passed, ticket in list(self._marks.values()) if not _ask(passed)]
        if self._announced is not None and self._announced not in pending:
            self._journal.write(Kind.DONE, *self._announced)
            self._announced = None
        if pending and self._announced is None:
            self._announced = pending[0]
            self._journal.write(Kind.WAIT, *pending[0])


def _ask(passed: Passed) -> bool:
    try:
        return passed()
    except RuntimeError:  # the device has failed, which the program will hear of by itself
        return True

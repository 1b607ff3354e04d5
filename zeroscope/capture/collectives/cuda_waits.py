"""Waits that a GPU does on a rank's behalf.

NCCL makes a stream wait for a collective and lets the host run on, to block at some later line. So a mark is put on
that stream, and the watchdog asks a stalled rank's marks whether the stream has passed them. Nothing is synchronised.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zeroscope.capture.recorder import Recorder
from zeroscope.patching.patches import Function, Patches
from zeroscope.trace.catalog import StackId
from zeroscope.trace.events import Kind

Passed = Callable[[], bool]
_MOST_MARKS = 4096
"""More than CUDA queues: by then the host has blocked, or the oldest has passed."""
_MOST_BEHIND = 64


class Ticket(NamedTuple):
    number: int
    detail: int
    stack: StackId


class _Mark(NamedTuple):
    passed: Passed
    ticket: Ticket
    device: Any
    issued: int
    marked: int
    """Both count the rank's events."""


def is_capturing() -> bool:
    """Inside the capture of a CUDA graph nothing runs, and to ask whether an event has passed is an error."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def mark_stream(device: Any) -> Passed:
    """On the tensor's device, which is not the current one in a program that never calls `set_device`."""
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))

    def passed() -> bool:
        torch.cuda.set_device(device)  # or the watchdog's thread would make a context on the first GPU
        return bool(event.query())

    return passed


class DeviceWaits:
    def __init__(self, recorder: Recorder, patches: Patches) -> None:
        self._recorder = recorder
        self._marks: deque[_Mark] = deque(maxlen=_MOST_MARKS)
        """Oldest first. One stuck collective holds up all later ones on its stream, matched or not."""
        self._announced: list[Ticket] = []
        self.issued: dict[Ticket, tuple[Any, int]] = {}
        """Collectives on a GPU that no stream waits for yet, each with its device and its place among the events."""
        self._asking = threading.Lock()
        self._captures = 0
        self.issuing: Ticket | None = None
        """The collective whose call is running. NCCL blocks there in a group's first one, to connect."""
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._beginning_capture)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._ending_capture)

    def _beginning_capture(self, original: Function) -> Function:
        """A query from any thread would invalidate the graph, and the watchdog's cannot see another's capture."""

        def begin(*args: Any, **kwargs: Any) -> Any:
            with self._asking:
                result = original(*args, **kwargs)
                self._captures += 1
            return result

        return begin

    def _ending_capture(self, original: Function) -> Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                self._captures = max(self._captures - 1, 0)

        return end

    def issue(self, device: Any, ticket: Ticket) -> None:
        if len(self.issued) >= _MOST_MARKS:
            self.issued.pop(next(iter(self.issued)), None)
        self.issued[ticket] = device, self._recorder.count

    def follow(self, ticket: Ticket) -> None:
        """The current stream has just been made to wait for this collective, if that runs on a GPU."""
        if self.issued and ticket in self.issued:
            device, issued = self.issued.pop(ticket)
            if not is_capturing():
                self._marks.append(_Mark(mark_stream(device), ticket, device, issued, self._recorder.count))

    def _pending(self) -> list[Ticket]:
        """The oldest collective that has not ended, then those that cannot start before it does."""
        with self._asking:
            while self._marks and not self._captures and _ask(self._marks[0].passed):
                self._marks.popleft()
            marks = [] if self._captures else list(self._marks)
        behind = [later for later in marks[1:] if later.issued >= marks[0].marked and later.device == marks[0].device]
        return [mark.ticket for mark in (*marks[:1], *behind[:_MOST_BEHIND])] or list(filter(None, [self.issuing]))

    def record(self, stalled: bool) -> None:
        """On the watchdog's thread: record the start and the end of a wait. The oldest is written last."""
        pending = self._pending() if stalled or self._announced else []
        if self._announced[:1] != pending[:1]:
            for ticket in self._announced:
                self._recorder.write(Kind.DONE, *ticket)
            self._announced = pending if stalled else []
            for ticket in reversed(self._announced):
                self._recorder.write(Kind.WAIT, *ticket)


def _ask(passed: Passed) -> bool:
    try:
        return passed()
    except RuntimeError:  # the device has failed, which the program will hear of by itself
        return True

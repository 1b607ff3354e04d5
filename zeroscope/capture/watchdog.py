"""A thread that records where a rank stands when it has gone quiet."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable

from zeroscope.capture.context import Context
from zeroscope.trace.catalog import NO_STACK
from zeroscope.trace.events import Snapshot, Stall

_TICK = 0.25
_QUIET_TICKS = 4
_REPEAT_SHARE = 20
"""A stall is recorded again when it has grown by this part of itself, so that a killed rank's record has its length."""
_SNAPSHOTS_AT_ONE_LENGTH = 100


class Watchdog:
    def __init__(self, context: Context, flush: bool) -> None:
        self._context = context
        self._flush = flush
        self._stop = threading.Event()
        self._watched = threading.get_ident()
        self._thread = threading.Thread(
            target=context.boundary.guard(self._run), name="zeroscope watchdog", daemon=True
        )
        self._snapshots_taken = 0
        self._has_snapshots = False
        """The present stall has been recorded with them."""
        self.on_tick: list[Callable[[bool], None]] = []
        """Called with whether the rank is stalled."""

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(2)

    def _snapshots(self, quiet: int) -> tuple[Snapshot, ...]:
        """A job whose every step stalls would fill its stream with them, so ever longer stalls are needed."""
        if self._has_snapshots or quiet < _QUIET_TICKS << self._snapshots_taken // _SNAPSHOTS_AT_ONE_LENGTH:
            return ()
        self._has_snapshots = True
        self._snapshots_taken += 1
        take = self._context.boundary.guard(self._context.take_snapshots)
        return take(sys._current_frames().get(self._watched)) or ()

    def _run(self) -> None:
        recorder, seen, quiet, recorded, due = self._context.recorder, -1, 0, NO_STACK, 0
        while not self._stop.wait(_TICK):
            quiet = quiet + 1 if recorder.count == seen else 0
            recorded, due = (recorded, due) if quiet else (NO_STACK, 0)
            self._has_snapshots = self._has_snapshots and quiet > 0
            before = recorder.count
            for callback in self.on_tick:
                callback(quiet >= _QUIET_TICKS)
            if quiet and quiet % _QUIET_TICKS == 0:
                with contextlib.suppress(RuntimeError):  # the program changed a model under the walk
                    self._context.models.refresh(adopt=False)
                stack = self._context.stacks.of_thread(sys._current_frames().get(self._watched))
                if (stack != recorded or quiet >= due) and recorder.count == before:
                    recorder.fact(Stall(self._snapshots(quiet)), recorded := stack)
                if quiet >= due:
                    due = quiet + quiet // _REPEAT_SHARE
                    if self._flush:
                        recorder.flush()
            seen = recorder.count

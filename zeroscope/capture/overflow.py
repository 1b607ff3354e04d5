"""Chooses what goes into the last room of a stream that can grow no more."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

from zeroscope.trace.events import Checksum, Kind, Replica
from zeroscope.trace.streams.stream import StreamWriter

NEVER_REPEATED = (Checksum, Replica)
"""Facts that are new in every step, and that mean something only beside other ranks'."""
_CONTEXT = 256
"""Rows kept on each side of a new one, within its step: a write is judged by the release after it."""


class Overflow:
    """A rank's own rules need its uses and facts alone, and learn nothing from a step that only repeats them."""

    def __init__(self, writer: StreamWriter) -> None:
        self._writer = writer
        self._seen: set[Hashable] = set()
        self._held: deque[bytes] = deque(maxlen=_CONTEXT)
        self._phase = b""
        self._step = self._phase_step = self._kept_step = -1
        self._following = 0

    def offer(self, row: bytes, kind: Kind, event: Hashable, step: int) -> None:
        if step != self._step:
            self._step, self._following = step, 0
            self._held.clear()
        if kind is Kind.PHASE:
            self._phase, self._phase_step = row, step
        elif kind in (Kind.USE, Kind.FACT):
            self._held.append(row)
            if event not in self._seen:
                self._seen.add(event)
                self._following = _CONTEXT
            if self._following:
                self._following -= 1
                if self._kept_step != self._phase_step:
                    self._writer.write(self._phase)  # It gives the rows after it their step.
                self._kept_step = self._phase_step
                while self._held:
                    self._writer.write(self._held.popleft())

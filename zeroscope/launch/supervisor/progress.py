"""What the launcher knows of each rank while it runs, and the status line that tells it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from zeroscope.formatting import ranks_text
from zeroscope.launch.process.messages import Ended, Exited, Paused
from zeroscope.trace.catalog import NO_STACK
from zeroscope.trace.events import Collective, Gap, Kind, Phase, PhaseChange, Stall
from zeroscope.trace.streams.stream import StreamReader

SLOW_SECONDS = 2.0
SLOW_IMPORT_SECONDS = 60.0
"""Importing torch and its neighbours often takes tens of seconds, which is no news."""


@dataclass(eq=False)
class Progress:
    rank: int
    stream: StreamReader
    moved: float
    """When it last recorded an event other than a stall."""
    pid: int = 0
    events: int = 0
    step: int = 0
    first_step: int = 0
    """The steps that a session's earlier cells took. `step` counts on from there."""
    phase: Phase = Phase.SETUP
    collective: str = ""
    """The operation that it waits for, if its last event is a wait."""
    stalled_at: int = NO_STACK
    stopped_since: float | None = None
    paused: Paused | None = None
    ended: Ended | None = None
    leaving_since: float | None = None
    exited: Exited | None = None
    unrecorded: bool = False
    """The rank's stream is full, so a lack of events does not mean a hang."""

    @property
    def failed(self) -> bool:
        if self.ended is not None and self.ended.status:
            return True
        return self.exited is not None and self.exited.code != 0 and self.leaving_since is None

    @property
    def running(self) -> bool:
        """It is still inside the program."""
        return self.ended is None and self.exited is None

    def follow(self, now: float) -> None:
        """Take in the rank's new events."""
        rows = self.stream.poll()
        details = self.stream.catalog.details
        facts = np.unique(rows["detail"][rows["kind"] == Kind.FACT])
        self.unrecorded |= any(getattr(details[number], "gap", None) is Gap.FULL for number in facts)
        if self.unrecorded:
            self.moved, self.collective = now, ""
        if not len(rows):
            return
        self.events += len(rows)
        for row in rows[np.flatnonzero(rows["kind"] == Kind.PHASE)[-1:]]:
            if isinstance(change := details[row["detail"]], PhaseChange):
                self.step, self.phase = int(row["subject"]) - self.first_step, change.phase
        stalled_at = NO_STACK
        for row in rows[::-1]:
            detail = details[row["detail"]]
            if not isinstance(detail, Stall):
                pending = isinstance(detail, Collective) and row["kind"] == Kind.WAIT
                self.moved, self.collective = now, detail.operation if pending else ""
                break
            stalled_at = row["stack"] if stalled_at == NO_STACK else stalled_at
        self.stalled_at = int(stalled_at)

    def is_importing_library(self) -> bool:
        """It stalled in an import, with none of the user's code running inside that import."""
        innermost_first = reversed(self.stream.catalog.stack(self.stalled_at))
        library_frames = takewhile(lambda frame: not frame.user, innermost_first)
        return any(frame.file.startswith("<frozen importlib") for frame in library_frames)

    def is_slow(self, now: float) -> bool:
        is_routine = not self.collective and not self.stopped_since and self.is_importing_library()
        return self.paused is None and now - self.moved >= (SLOW_IMPORT_SECONDS if is_routine else SLOW_SECONDS)

    def activity(self) -> str:
        if self.stopped_since:
            return "stopped by a signal"
        return f"waiting in {self.collective}" if self.collective else "busy"

    def whereabouts(self) -> str:
        """Its stack in brief, such as `train.py, line 40 > load (data.py, line 12)`."""
        frames = self.stream.catalog.stack(self.stalled_at)
        shown = [frame for frame in frames if frame.user][-3:]
        shown += [frame for frame in frames[-1:] if not frame.user]
        return " > ".join(
            frame.place if frame.function == "<module>" else f"{frame.function} ({frame.place})" for frame in shown
        )


@dataclass(frozen=True)
class Status:
    headline: str
    delays: tuple[str, ...] = ()
    """A line for each set of ranks that has been in one place for a while."""
    seconds: float = 0.0
    """How long the shortest of those delays has lasted."""


def status(ranks: Sequence[Progress], now: float) -> Status:
    running = [rank for rank in ranks if rank.running]
    places: dict[str, list[int]] = {}
    for rank in ranks:
        moving = f"step {rank.step}, {rank.phase}" if rank.phase != Phase.SETUP else "setting up"
        place = moving.replace(", between", "") if rank.running else "failed" if rank.failed else "finished"
        places.setdefault(place, []).append(rank.rank)
    headline = " | ".join(f"{ranks_text(numbers)}: {place}" for place, numbers in list(places.items())[:4])
    slow = [rank for rank in running if rank.is_slow(now)]
    delays: dict[str, list[int]] = {}
    for rank in sorted(slow, key=lambda rank: bool(rank.collective)):
        doing, where = rank.activity(), rank.whereabouts()
        delays.setdefault(f"{doing} at {where}" if where else doing, []).append(rank.rank)
    lines = tuple(f"{ranks_text(numbers)}: {text}" for text, numbers in list(delays.items())[:4])
    return Status(headline, lines, min((now - rank.moved for rank in slow), default=0.0))

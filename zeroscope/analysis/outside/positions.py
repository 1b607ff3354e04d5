"""Where each rank stood when it was last seen, and the sets of ranks that stood alike."""

from __future__ import annotations

import re
import sys
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.divergence import describe
from zeroscope.analysis.outside.activities import Activity, Waits, activity_of
from zeroscope.analysis.ranks.matching import POINT_TO_POINT
from zeroscope.formatting import seconds_text
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Collective, Event, Kind, Raised, Sighting
from zeroscope.trace.outside import Source
from zeroscope.trace.run import Rank, Run

_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)


class Status(Enum):
    WAITING = auto()
    """In a collective, when it was looked at."""
    MAY_BE_WAITING = auto()
    TIMED_OUT = auto()
    CUT_OFF = auto()
    """Its collective failed in another way, as when a peer has gone."""
    ELSEWHERE = auto()
    """It is in no collective."""

    @property
    def joined(self) -> bool:
        return self is not Status.ELSEWHERE


class Position(NamedTuple):
    event: Event
    status: Status
    frames: tuple[Frame, ...]
    activity: Activity
    text: str
    wait: Event | None = None
    """The collective that it waits in, where a backend has told its number."""
    sighting: Sighting = Sighting()

    @property
    def place(self) -> Hashable:
        """Equal for ranks in one collective. A collective's root and its peers are on different lines of torch."""
        if self.wait is not None and isinstance(collective := self.wait.detail, Collective):
            if collective.operation in POINT_TO_POINT:
                return collective.group
            return collective.group, self.wait.subject, collective.operation, collective.numel, collective.dtype
        plumbing = ("torch", "deepspeed.comm", *sys.stdlib_module_names)
        lines = [(frame.name, frame.line) for frame in self.frames if frame.user or not frame.is_in(*plumbing)]
        return self.activity.text, *lines


class Alike(NamedTuple):
    ranks: tuple[int, ...]
    position: Position
    """That of the first."""


def _of_sighting(event: Event, seen: Sighting, frames: tuple[Frame, ...], on_gpu: bool) -> Position:
    activity = activity_of(frames, seen.module_class)
    where = f" in {activity.text}" if activity.text else ""
    if seen.stopped:
        status, text = Status.ELSEWHERE, f"is stopped by a signal or a debugger{where}"
    elif seen.moved:
        status, text = Status.ELSEWHERE, f"is getting on, and was last seen{where or ' here'}"
    elif activity.waits is Waits.FOR_RANKS:
        status, text = Status.WAITING, f"waits{where}"
    elif activity.waits is Waits.PERHAPS or (activity.waits is Waits.UNKNOWN and on_gpu):
        # NCCL lets the host run on, to block at some later line that needs the GPU.
        is_asleep = seen.seconds > 0 and not seen.ran
        status = Status.WAITING if is_asleep and activity.waits is Waits.PERHAPS else Status.MAY_BE_WAITING
        text = f"waits{where}" if status is Status.WAITING else f"stands{where or ' here'}, perhaps behind a collective"
    else:
        status, text = Status.ELSEWHERE, f"stands{where or ' here'}, with no collective on its stack"
    return Position(event, status, frames, activity, text, sighting=seen)


def _position(context: Context, run: Run, rank: Rank, source: Source) -> Position:
    events = list(run.events(rank, rank.positions(Kind.WAIT, Kind.FACT)))
    wait = next((event for event in events if event.kind is Kind.WAIT), None)
    last = run.event(rank.rank, len(rank.rows) - 1)
    frames = context.frames(max(events, key=lambda event: event.stack >= 0, default=last).stack)
    activity = activity_of(frames)
    if wait is not None:
        numbered = f" (number {wait.subject:,})" if wait.subject else ""
        what = f"{describe(context, wait)}{numbered}{f', in {activity.occasion}' if activity.occasion else ''}"
        if source is Source.LOG:
            return Position(wait, Status.TIMED_OUT, frames, activity, f"timed out in {what}", wait)
        return Position(wait, Status.WAITING, frames, activity, f"waits in {what}", wait)
    if isinstance(last.detail, Raised):
        timed_out = bool(_TIMED_OUT.search(last.detail.message))
        text = f"{'timed out' if timed_out else 'lost a connection'} in {activity.text or 'a collective'}"
        return Position(last, Status.TIMED_OUT if timed_out else Status.CUT_OFF, frames, activity, text)
    if isinstance(last.detail, Sighting):
        if not frames and rank.exit is not None:
            return Position(last, Status.CUT_OFF, frames, activity, f"ended with {rank.exit.signal or 'an error'}")
        on_gpu = run.about.device == "cuda" or (source is Source.LOG and not run.about.device)
        return _of_sighting(last, last.detail, frames, on_gpu)
    issued = f"{describe(context, last)}, " if getattr(last.detail, "operation", "") else ""
    return Position(
        last, Status.ELSEWHERE, frames, activity, f"is in no collective; its last was {issued}number {last.subject:,}"
    )


def positions_of(context: Context, run: Run, source: Source) -> dict[int, Position]:
    return {rank.rank: _position(context, run, rank, source) for rank in run.ranks if len(rank.rows)}


def sets_of(positions: Iterable[Position], by_text: bool = False) -> list[Alike]:
    """The smallest set first."""
    alike: dict[Hashable, list[Position]] = {}
    for position in positions:
        alike.setdefault((position.place, position.text if by_text else ""), []).append(position)
    found = [Alike(tuple(position.event.rank for position in members), members[0]) for members in alike.values()]
    return sorted(found, key=lambda members: (len(members.ranks), members.ranks))


def still_for(positions: Iterable[Position]) -> str:
    """` for at least 10 s`, or nothing for ranks that were looked at once."""
    seconds = min((position.sighting.seconds for position in positions), default=0.0)
    return f" for at least {seconds_text(seconds)}" if seconds else ""

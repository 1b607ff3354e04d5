"""Waits that end by themselves, and waits that ended in an exception."""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np

from zeroscope.trace.events import Collective, Event, Kind, Purpose
from zeroscope.trace.run import Rank, Run

SHORT_GROUP_TIMEOUT: Final = 30.0
SHORT_CALL_TIMEOUT: Final = 120.0
"""Seconds. A time-out that is given to one call is more likely meant to be caught than that of a whole group."""
_EARLY: Final = 0.95
"""A backend's timer is not quite in step with the record's."""


def has_short_timeout(event: Event) -> bool:
    """The program may count on this wait's time-out, so it is given the time to get there."""
    detail = event.detail
    if not isinstance(detail, Collective):
        return False
    return 0 < detail.timeout <= (SHORT_CALL_TIMEOUT if detail.own_timeout else SHORT_GROUP_TIMEOUT)


class FailedWait(NamedTuple):
    end: Event
    timed_out: bool


def failed_waits(run: Run, rank: Rank) -> list[Event]:
    """The ends of a rank's waits that raised."""
    codes = [
        code for code, detail in enumerate(run.catalog.details) if isinstance(detail, Collective) and detail.raised
    ]
    return list(run.events(rank, np.flatnonzero(np.isin(rank.rows["detail"], codes)))) if codes else []


def _unended_reduction(run: Run, rank: Rank) -> list[Event]:
    """DDP waits for its gradients in C++. An exception there leaves the wait open, and ends backward."""
    latest = rank.positions(Kind.WAIT, Kind.DONE, Kind.ENTER, Kind.COLLECTIVE)[-1:]
    for wait in run.events(rank, latest):
        if wait.kind is Kind.WAIT and getattr(wait.detail, "purpose", None) is Purpose.GRADIENTS:
            phases = rank.positions(Kind.PHASE)
            after = run.events(rank, phases[phases > wait.position][:1])
            return [wait._replace(position=event.position, time=event.time) for event in after]
    return []


def fatal_wait(run: Run, rank: Rank, in_collective: bool) -> FailedWait | None:
    """For a rank that an exception ended: the wait that it came out of."""
    ends = failed_waits(run, rank) if in_collective else _unended_reduction(run, rank)
    if not ends:
        return None
    end, rows = ends[-1], rank.rows[: ends[-1].position]
    assert isinstance(end.detail, Collective)
    timer = (end.detail.group, end.detail.timeout)
    # A time-out runs from the call that set it: the collective's, or the wait's.
    starts = [
        event
        for event in run.events(rank, np.flatnonzero((rows["subject"] == end.subject) & (rows["kind"] != Kind.DONE)))
        if isinstance(event.detail, Collective) and (event.detail.group, event.detail.timeout) == timer
    ]
    start = next((event for event in starts if event.kind is Kind.COLLECTIVE), starts[-1] if starts else end)
    return FailedWait(end, 0 < _EARLY * end.detail.timeout <= (end.time - start.time) / 1e6)

"""Where each rank stands at the end of its events."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from zeroscope.trace.events import Collective, Event, Finished, Kind, Raised, Stall
from zeroscope.trace.run import Rank, Run

_TAIL = 4_000


class FinalState(NamedTuple):
    last: Event | None = None
    """Its last event, stalls aside."""
    stall: Event | None = None
    """A stall that nothing followed."""
    finished: bool = False
    failed: bool = False
    """It raised or died by itself."""
    gone: bool = False
    """Its process ended by itself."""
    held_up: frozenset[tuple[int, int]] = frozenset()
    """The collectives, by group and number, that its GPU cannot start before its wait is over."""

    @property
    def wait(self) -> Event | None:
        return self.last if self.last is not None and self.last.kind is Kind.WAIT and not self.gone else None


def final_state(run: Run, rank: Rank) -> FinalState:
    last = stall = None
    finished = raised = False
    for position in range(len(rank.rows) - 1, max(len(rank.rows) - _TAIL, 0) - 1, -1):
        detail = run.catalog.details[rank.rows["detail"][position]]
        if isinstance(detail, Stall):
            stall = stall or (None if finished else run.event(rank.rank, position))
        elif isinstance(detail, Finished) and not finished and not raised:
            finished = True
        elif isinstance(detail, Raised) and not raised:
            raised = True
        else:
            last = next(run.events(rank, np.array([position])))
            break
    ended = rank.exit
    gone = ended is not None and not ended.by_launcher and ended.signal != "SIGSTOP"
    # Gloo can abort at interpreter exit, after a program that was right.
    died = ended is not None and gone and (bool(ended.status) if not ended.signal else not finished)
    return FinalState(last, stall, finished, raised or died, gone or finished or raised, _held_up(run, rank, last))


def _held_up(run: Run, rank: Rank, last: Event | None) -> frozenset[tuple[int, int]]:
    """They stand just before the wait, as waits that have not ended either."""
    if last is None or last.kind is not Kind.WAIT:
        return frozenset()
    rows = rank.rows[max(last.position - _TAIL, 0) : last.position][::-1]
    waits = takewhile(lambda row: row["kind"] == Kind.WAIT, rows)
    details = [(run.catalog.details[row["detail"]], int(row["subject"])) for row in waits]
    return frozenset((detail.group, number) for detail, number in details if isinstance(detail, Collective))


def final_states(run: Run) -> dict[int, FinalState]:
    return {rank.rank: final_state(run, rank) for rank in run.ranks}

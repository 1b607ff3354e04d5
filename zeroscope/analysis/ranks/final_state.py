"""Where each rank stands at the end of its events."""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from zeroscope.analysis.ranks.matching import Matching
from zeroscope.analysis.ranks.waits import FailedWait, fatal_wait
from zeroscope.trace.events import OS_EXIT, Collective, Event, Finished, Kind, Raised, Stall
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
    left: Event | None = None
    """Its call of `sys.exit` with status 0, or of `os._exit`."""
    abrupt: bool = False
    """Its process exited with status 0 before the interpreter had ended the program."""
    cut_off: bool = False
    """The exception that ended it came out of a collective."""
    fatal_wait: FailedWait | None = None
    """The wait that raised that exception."""

    @property
    def quiet(self) -> float:
        """The seconds for which it is known to have lived on with nothing to record."""
        return (self.stall.time - (self.last.time if self.last else 0)) / 1e6 if self.stall else 0.0

    @property
    def wait(self) -> Event | None:
        return self.last if self.last is not None and self.last.kind is Kind.WAIT and not self.gone else None


def final_state(run: Run, rank: Rank) -> FinalState:
    last = stall = left = None
    finished = raised = cut_off = False
    codes = rank.rows["detail"]
    for position in range(len(codes) - 1, -1, -1):
        detail = run.catalog.details[codes[position]]
        if isinstance(detail, Stall):
            stall = stall or (None if finished else run.event(rank.rank, position))
        elif isinstance(detail, Finished) and not finished and not raised:
            finished, left = True, run.event(rank.rank, position) if detail.by else None
        elif isinstance(detail, Raised) and not raised:
            raised, cut_off = True, detail.in_collective
        else:
            last = next(run.events(rank, np.array([position])))
            break
    ended = rank.exit
    gone = ended is not None and not ended.by_launcher and ended.signal != "SIGSTOP"
    # Gloo can abort at interpreter exit, after a program that was right.
    died = ended is not None and gone and (bool(ended.status) if not ended.signal else not finished)
    at_once = (gone and not finished) or (left is not None and getattr(left.detail, "by", "") == OS_EXIT)
    fatal = fatal_wait(run, rank, cut_off) if raised else None
    return FinalState(
        last,
        stall,
        finished,
        raised or died,
        gone or finished or raised,
        _held_up(run, rank, last),
        left,
        at_once and not (raised or died),
        cut_off or fatal is not None,
        fatal,
    )


def _held_up(run: Run, rank: Rank, last: Event | None) -> frozenset[tuple[int, int]]:
    """They stand just before the wait, as waits that have not ended either."""
    if last is None or last.kind is not Kind.WAIT:
        return frozenset()
    rows = rank.rows[max(last.position - _TAIL, 0) : last.position][::-1]
    waits = takewhile(lambda row: row["kind"] == Kind.WAIT, rows)
    details = [(run.catalog.details[row["detail"]], int(row["subject"])) for row in waits]
    return frozenset((detail.group, number) for detail, number in details if isinstance(detail, Collective))


def final_states(run: Run) -> dict[int, FinalState]:
    """An abrupt exit is a common way to end a program, and a failure only if another rank still needed this one."""
    where = {rank.rank: final_state(run, rank) for rank in run.ranks}
    abrupt = {rank for rank, state in where.items() if state.abrupt}
    if abrupt and all(state.cut_off for state in where.values() if state.failed):
        matching = Matching(run)
        waits = [state.fatal_wait.end if state.fatal_wait else state.wait for state in where.values()]
        absent = set().union(*(matching.absent(wait) for wait in waits if wait))
        # A rank that exits just after it has joined can take with it what it had not yet sent.
        needed = absent or (abrupt if any(state.cut_off for state in where.values()) else set())
        where |= {rank: where[rank]._replace(failed=True) for rank in abrupt & needed}
    return where

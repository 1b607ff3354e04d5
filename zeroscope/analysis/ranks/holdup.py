"""Finds the ranks that others wait for, in a record that is still growing or just before its waits failed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np

from zeroscope.analysis.ranks.final_state import FinalState, final_states
from zeroscope.analysis.ranks.matching import Matching
from zeroscope.trace.events import Event
from zeroscope.trace.run import Run

LONG_WAIT: Final = 2.0
"""Seconds. A shorter wait is the ordinary skew between ranks."""


class Before(NamedTuple):
    """A run as it stood when its first wait failed. Its events have the positions that they have in the whole."""

    run: Run
    where: dict[int, FinalState]
    timed_out: bool
    time: int | None
    """None where the waiting ranks were aborted, at a moment that no record holds."""


class Holdup(NamedTuple):
    late: dict[int, FinalState]
    """The ranks that have not joined, and wait for nothing themselves."""
    waits: dict[int, Event]
    """Those that the late ranks hold up, directly or through other ranks."""
    seconds: float
    """The longest of these waits has lasted at least so long."""


def _aborted_in_wait(run: Run, rank: int, state: FinalState) -> bool:
    """As NCCL's watchdog ends a rank whose collective has timed out."""
    ended = run.rank(rank).exit
    waited = state._replace(gone=False).wait is not None and state.quiet >= LONG_WAIT
    return waited and ended is not None and ended.signal == "SIGABRT"


def before_waits_failed(run: Run, where: Mapping[int, FinalState]) -> Before | None:
    """None unless some rank failed, and each that did was waiting for others."""
    failed = {rank: state for rank, state in where.items() if state.failed}
    if not failed or not all(state.fatal_wait or _aborted_in_wait(run, rank, state) for rank, state in failed.items()):
        return None
    waits = [state.fatal_wait for state in failed.values() if state.fatal_wait]
    time = min((wait.end.time for wait in waits), default=None)
    ranks = [
        replace(rank, exit=None, rows=rank.rows[: None if time is None else np.searchsorted(rank.rows["time"], time)])
        for rank in run.ranks
    ]
    cut = replace(run, ranks=ranks)
    return Before(cut, final_states(cut), any(wait.timed_out for wait in waits), time)


def find_holdup(
    run: Run, where: Mapping[int, FinalState], until: int | None = None, timed_out: bool = False
) -> Holdup | None:
    """`until` is when the waits ended. Short of a time-out, they must be long and the late ranks silent."""
    waits = {rank: state.wait for rank, state in where.items() if state.wait is not None}
    if not waits:
        return None
    matching = Matching(run)
    if not (waits := {rank: wait for rank, wait in waits.items() if rank not in matching.gaps}):
        return None
    absent = {rank: matching.absent(wait) & (where.keys() - matching.gaps.keys()) for rank, wait in waits.items()}
    ends = {rank: until or (where[rank].stall or wait).time for rank, wait in waits.items()}
    now = max(ends.values())

    def is_late(state: FinalState) -> bool:
        silent = state.last is None or max(state.quiet, (now - state.last.time) / 1e6) >= LONG_WAIT
        return state.wait is None and not state.gone and (silent or timed_out)

    late = {rank: where[rank] for rank in sorted(set().union(*absent.values())) if is_late(where[rank])}
    held: set[int] = set()
    while more := {rank for rank in waits.keys() - held if not absent[rank].isdisjoint(held.union(late))}:
        held |= more
    seconds = max(((ends[rank] - waits[rank].time) / 1e6 for rank in held), default=0.0)
    if not held or (seconds < LONG_WAIT and not timed_out):
        return None
    return Holdup(late, {rank: waits[rank] for rank in sorted(held)}, seconds)

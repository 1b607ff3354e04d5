"""Puts ranks from several machines on one clock, by the collectives that they took part in together.

No rank leaves an all-reduce before every rank has entered it. Each such collective therefore bounds
the offset between two clocks from both sides, and the middle of the tightest bounds is the estimate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zeroscope.trace.events import Collective, Kind
from zeroscope.trace.run import Rank, Run

Times = NDArray[np.int64]
_RENDEZVOUS: Final = frozenset({"all_gather", "all_reduce", "reduce_scatter", "all_to_all", "barrier"})
_SPAN: Final = 1024
"""Collectives for each estimate. Clocks drift, so a long run gets many."""
_NEVER: Final = 2**60
_MOST_REFERENCES: Final = 8


class _Meetings(NamedTuple):
    """A rank's collectives, sorted by a key of group and number."""

    keys: Times
    entered: Times
    left: Times


def _meetings(rank: Rank, groups: Times) -> _Meetings:
    def keyed(kind: Kind) -> tuple[Times, Times]:
        rows = rank.rows[rank.positions(kind)]
        rows = rows[groups[rows["detail"]] >= 0]
        keys, first = np.unique(groups[rows["detail"]] << 32 | rows["subject"], return_index=True)
        return keys, rows["time"][first]

    (keys, entered), (done_keys, done) = keyed(Kind.COLLECTIVE), keyed(Kind.DONE)
    left = np.full(len(keys), _NEVER)
    _, here, there = np.intersect1d(keys, done_keys, assume_unique=True, return_indices=True)
    left[here] = done[there]
    return _Meetings(keys, entered, left)


def _offsets(reference: _Meetings, own: _Meetings) -> tuple[list[float], list[float]]:
    """Times on the own clock, and what to add at each for the reference's."""
    _, theirs, ours = np.intersect1d(reference.keys, own.keys, assume_unique=True, return_indices=True)
    order = np.argsort(own.entered[ours], kind="stable")
    if not len(order):
        return [], []
    times, offsets = [], []
    for span in np.array_split(order, max(len(order) // _SPAN, 1)):
        a, b = theirs[span], ours[span]
        lowest, highest = (reference.entered[a] - own.left[b]).max(), (reference.left[a] - own.entered[b]).min()
        # With NCCL a wait only orders streams and returns at once, so the bounds can cross.
        bounded = -_NEVER // 2 < lowest <= highest < _NEVER // 2
        offsets.append(float((lowest + highest) / 2 if bounded else np.median(reference.entered[a] - own.entered[b])))
        times.append(float(np.median(own.entered[b])))
    return times, offsets


def align(run: Run, machines: Sequence[Sequence[int]]) -> dict[int, float | None]:
    """Move each machine's ranks onto the first machine's clock, in place.

    Gives, by each later machine's first rank, the seconds added, or None where no collective ties it to the others.
    """
    groups = np.array(
        [
            detail.group
            if isinstance(detail, Collective) and detail.operation in _RENDEZVOUS and not detail.raised
            else -1
            for detail in run.catalog.details
        ],
        np.int64,
    )
    references = [_meetings(run.rank(rank), groups) for rank in machines[0][:1]]
    moved: dict[int, float | None] = {}
    for ranks in machines[1:]:
        own = _meetings(run.rank(ranks[0]), groups)
        estimates = (_offsets(reference, own) for reference in references)
        times, offsets = next((estimate for estimate in estimates if estimate[0]), ([], []))
        moved[ranks[0]] = offsets[0] / 1e6 if times else None
        if times:
            for number in ranks:
                column = run.rank(number).rows["time"]
                column[:] = np.maximum.accumulate(column + np.interp(column, times, offsets).astype(np.int64))
            if len(references) < _MOST_REFERENCES:
                references.append(_meetings(run.rank(ranks[0]), groups))
    earliest = min((int(rank.rows["time"][0]) for rank in run.ranks if len(rank.rows)), default=0)
    for rank in run.ranks:
        rank.rows["time"] -= earliest
    return moved

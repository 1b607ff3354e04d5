"""Lines up the ranks' collectives, by their numbers in each group."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zeroscope.analysis.gaps import first_gaps
from zeroscope.trace.events import ANY_SOURCE, Blind, Collective, Event, Kind, Purpose
from zeroscope.trace.run import Run

POINT_TO_POINT = ("send", "recv")
_REDUCING = ("all_reduce", "reduce_scatter", "reduce")


def outline(collective: Collective) -> Hashable:
    """What the backend needs to be equal on all ranks."""
    if collective.operation in POINT_TO_POINT:
        return "transfer"
    size = collective.nbytes if collective.numel >= 0 else -1
    return collective.operation, size, collective.root, collective.dtype if collective.operation in _REDUCING else ""


def meaning(collective: Collective) -> Hashable:
    """What must be equal for the result to be right. A weight has no final name yet at its creation."""
    return outline(collective), () if collective.purpose is Purpose.CREATION else collective.parameters


class Issued(NamedTuple):
    """One rank's collectives in one group."""

    numbers: NDArray[np.int32]
    details: NDArray[np.int32]
    positions: NDArray[np.intp]

    def position(self, number: int) -> int | None:
        index = int(np.searchsorted(self.numbers, number))
        return int(self.positions[index]) if index < len(self.numbers) and self.numbers[index] == number else None


class Matching:
    def __init__(self, run: Run) -> None:
        self._details = details = run.catalog.details
        unmatched = POINT_TO_POINT if Blind(ANY_SOURCE) in details else ()
        group_of = np.array(
            [
                detail.group if isinstance(detail, Collective) and detail.operation not in unmatched else -1
                for detail in details
            ]
        )
        self.gaps = first_gaps(run)
        """What these ranks issued, and whether they wait, is unknown from there on."""
        self.groups: dict[int, dict[int, Issued]] = {}
        for rank in run.ranks:
            positions = rank.positions(Kind.COLLECTIVE)
            if rank.rank in self.gaps:
                positions = positions[positions < self.gaps[rank.rank].position]
            numbers, chosen = rank.rows["subject"][positions], rank.rows["detail"][positions]
            groups = group_of[chosen] if len(chosen) else chosen
            for group in np.unique(groups[groups >= 0]).tolist():
                index = np.flatnonzero(groups == group)
                index = index[np.argsort(numbers[index], kind="stable")]
                self.groups.setdefault(group, {})[rank.rank] = Issued(numbers[index], chosen[index], positions[index])
        self._members = run.catalog.groups
        self._absent: dict[tuple[int, int], set[int]] = {}
        self._codes: dict[bool, NDArray[np.int64]] = {}

    def last(self, group: int, rank: int) -> int:
        """The number of a rank's last collective in a group, or -1."""
        issued = self.groups.get(group, {}).get(rank)
        return -1 if issued is None else int(issued.numbers[-1])

    def absent(self, event: Event) -> set[int]:
        """The members of its group that have not issued this event's collective."""
        if not isinstance(event.detail, Collective) or (group := event.detail.group) not in self.groups:
            return set()
        if (group, event.subject) not in self._absent:
            members = self._members[group].ranks
            self._absent[group, event.subject] = {rank for rank in members if self.last(group, rank) < event.subject}
        return self._absent[group, event.subject]

    def first_difference(self, group: int, outline_only: bool = False) -> int | None:
        """The lowest number under which two ranks issued different things."""
        if outline_only not in self._codes:
            known: dict[Hashable, int] = {}
            sign = outline if outline_only else meaning
            signs = [
                known.setdefault(sign(detail), len(known)) if isinstance(detail, Collective) else -1
                for detail in self._details
            ]
            self._codes[outline_only] = np.array(signs, np.int64)
        codes, members = self._codes[outline_only], list(self.groups.get(group, {}).values())
        longest = max(members, key=lambda issued: int(issued.numbers[-1]), default=None)
        if longest is None:
            return None
        found = []
        for issued in members:
            index = np.searchsorted(longest.numbers, issued.numbers)
            differs = (longest.numbers[index] == issued.numbers) & (
                codes[longest.details[index]] != codes[issued.details]
            )
            found += issued.numbers[differs][:1].tolist()
        return min(found, default=None)

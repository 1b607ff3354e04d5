"""The events of one cause, from which one finding is made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroscope.trace.events import Event, Use


class Occurrence(NamedTuple):
    """Two events that agree in all of this come from two runs of their line."""

    rank: int
    weights: tuple[int, ...]
    stack: int
    action: tuple[str, ...]
    """For a use: its operator, access and route."""


@dataclass
class Evidence:
    """The events of one cause."""

    firsts: dict[int, Event] = field(default_factory=dict)
    lasts: dict[int, Event] = field(default_factory=dict)
    weights: dict[int, None] = field(default_factory=dict)
    occurrences: Counter[Occurrence] = field(default_factory=Counter)

    def add(self, event: Event, weights: Iterable[int] | None = None, times: int = 1) -> None:
        weights = (event.subject,) if weights is None else tuple(weights)
        use = event.detail
        action = (use.operator, use.access, use.route) if isinstance(use, Use) else ()
        self._widen(event)
        self.weights.update(dict.fromkeys(weights))
        self.occurrences[Occurrence(event.rank, weights, event.stack, action)] += times

    def absorb(self, other: Evidence) -> None:
        for event in (*other.firsts.values(), *other.lasts.values()):
            self._widen(event)
        self.weights.update(other.weights)
        self.occurrences.update(other.occurrences)

    def _widen(self, event: Event) -> None:
        if event.rank not in self.firsts or event.position < self.firsts[event.rank].position:
            self.firsts[event.rank] = event
        if event.rank not in self.lasts or event.position > self.lasts[event.rank].position:
            self.lasts[event.rank] = event

    @property
    def count(self) -> int:
        return self.occurrences.total()

    @property
    def first(self) -> Event:
        """The first event on the lowest rank."""
        return self.firsts[min(self.firsts)]

    @property
    def time(self) -> int:
        return min((event.time for event in self.firsts.values()), default=2**62)


class EvidenceTable(dict[Hashable, Evidence]):
    def __missing__(self, key: Hashable) -> Evidence:
        self[key] = evidence = Evidence()
        return evidence


def is_allowed(event: Event) -> bool:
    return bool(getattr(event.detail, "allowed", False))

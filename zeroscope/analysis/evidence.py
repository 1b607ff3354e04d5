"""The events of one cause, from which one finding is made."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from zeroscope.trace.events import (
    Event,
)


@dataclass
class Evidence:
    """The events of one cause."""

    firsts: dict[int, Event] = field(default_factory=dict)
    lasts: dict[int, Event] = field(default_factory=dict)
    weights: dict[int, None] = field(default_factory=dict)
    count: int = 0

    def add(self, event: Event, weights: Iterable[int] | None = None) -> None:
        if event.rank not in self.firsts or event.position < self.firsts[event.rank].position:
            self.firsts[event.rank] = event
        if event.rank not in self.lasts or event.position > self.lasts[event.rank].position:
            self.lasts[event.rank] = event
        self.weights.update(dict.fromkeys((event.subject,) if weights is None else weights))
        self.count += 1

    def absorb(self, other: Evidence) -> None:
        count = self.count + other.count
        for event in (*other.firsts.values(), *other.lasts.values()):
            self.add(event, other.weights)
        self.count = count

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

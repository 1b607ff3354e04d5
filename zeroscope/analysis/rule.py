"""What a rule is, and how the events of one cause become one finding."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from zeroscope.analysis.scene import Scene
from zeroscope.trace.events import Event
from zeroscope.trace.verdict import Finding, Moment, Severity


@dataclass(frozen=True)
class Lesson:
    """What `zeroscope explain` teaches of a kind."""

    name: str
    summary: str
    explanation: str
    wrong: str
    right: str
    messages: tuple[str, ...] = ()
    """Errors that people meet when this happens."""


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


class Tally(dict[Hashable, Evidence]):
    def __missing__(self, key: Hashable) -> Evidence:
        self[key] = evidence = Evidence()
        return evidence


@dataclass
class Claim:
    """A finding as its rule made it, before it is linked to an exception and put in order."""

    finding: Finding
    evidence: Evidence
    allowed: bool = False
    explains: frozenset[int] = frozenset()
    """Ranks whose failure the rule itself knows to follow from this."""
    when: int | None = None
    """When it became a fault, if that is later than its first event."""

    @property
    def time(self) -> int:
        return self.evidence.time if self.when is None else self.when


def is_allowed(event: Event) -> bool:
    return bool(getattr(event.detail, "allowed", False))


class Rule:
    """Takes a rank's `USE` and `FACT` events in order, then one rank's after another's."""

    lesson: ClassVar[Lesson]

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.tally = Tally()

    def see(self, event: Event) -> bool:
        """True if the event is this rule's alone, so that later rules are not shown it."""
        return False

    def claims(self) -> Iterator[Claim]:
        """The findings so far. It may be asked again after more events."""
        for evidence in self.tally.values():
            yield self.claim(evidence)

    def claim(self, evidence: Evidence) -> Claim:
        raise NotImplementedError

    def count(self, event: Event, *key: Hashable) -> bool:
        """File an event on a weight under its model and its line, or under `key`."""
        place = key or self.scene.line(event.stack)
        self.tally[self.scene.weight(event).model, is_allowed(event), *place].add(event)
        return True

    def names(self, evidence: Evidence) -> list[str]:
        return [self.scene.catalog.parameters[weight].name for weight in evidence.weights]

    def make(self, evidence: Evidence, severity: Severity, title: str, stack: int | None = None, **more: Any) -> Claim:
        scene, first = self.scene, evidence.first
        stack = first.stack if stack is None else stack
        weights = [scene.catalog.parameters[weight] for weight in evidence.weights]
        fields: dict[str, Any] = {
            "ranks": tuple(sorted(evidence.firsts)),
            "model": scene.catalog.models[weights[0].model].label if weights else None,
            "parameters": tuple(dict.fromkeys(name for weight in weights for name in weight.names or (weight.key,))),
            "site": scene.site(stack),
            "stack": scene.frames(stack),
            "step": first.step,
            "count": evidence.count,
            "moments": tuple(Moment(rank, event.position) for rank, event in sorted(evidence.firsts.items())),
            "parameter_ids": tuple(evidence.weights),
            "repaired": scene.was_repaired(first.detail),
        }
        return Claim(Finding(self.lesson.name, severity, title, **{**fields, **more}), evidence, is_allowed(first))

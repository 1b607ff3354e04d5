"""What a rule is, and how the events of one cause become one finding."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from zeroscope.analysis.context import Context
from zeroscope.trace.events import Event
from zeroscope.trace.verdict import Finding, Moment, Severity


@dataclass(frozen=True)
class KindDoc:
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


class EvidenceTable(dict[Hashable, Evidence]):
    def __missing__(self, key: Hashable) -> Evidence:
        self[key] = evidence = Evidence()
        return evidence


@dataclass
class Draft:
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

    doc: ClassVar[KindDoc]

    def __init__(self, context: Context) -> None:
        self.context = context
        self.by_cause = EvidenceTable()

    def see(self, event: Event) -> bool:
        """True if the event is this rule's alone, so that later rules are not shown it."""
        return False

    def drafts(self) -> Iterator[Draft]:
        """The findings so far. It may be asked again after more events."""
        for evidence in self.by_cause.values():
            yield self.draft(evidence)

    def draft(self, evidence: Evidence) -> Draft:
        raise NotImplementedError

    def count(self, event: Event, *key: Hashable) -> bool:
        """File an event on a weight under its model and its line, or under `key`."""
        place = key or self.context.line(event.stack)
        self.by_cause[self.context.weight(event).model, is_allowed(event), *place].add(event)
        return True

    def names(self, evidence: Evidence) -> list[str]:
        return [self.context.catalog.parameters[weight].name for weight in evidence.weights]

    def make(self, evidence: Evidence, severity: Severity, title: str, stack: int | None = None, **more: Any) -> Draft:
        context, first = self.context, evidence.first
        stack = first.stack if stack is None else stack
        weights = [context.catalog.parameters[weight] for weight in evidence.weights]
        fields: dict[str, Any] = {
            "ranks": tuple(sorted(evidence.firsts)),
            "model": context.catalog.models[weights[0].model].label if weights else None,
            "parameters": tuple(dict.fromkeys(name for weight in weights for name in weight.names or (weight.key,))),
            "site": context.site(stack),
            "stack": context.frames(stack),
            "step": first.step,
            "count": evidence.count,
            "moments": tuple(Moment(rank, event.position) for rank, event in sorted(evidence.firsts.items())),
            "parameter_ids": tuple(evidence.weights),
            "repaired": context.was_repaired(first.detail),
        }
        return Draft(Finding(self.doc.name, severity, title, **{**fields, **more}), evidence, is_allowed(first))

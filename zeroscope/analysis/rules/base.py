"""What a rule is, and how its evidence becomes a finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.analysis.explain.causes import Why
from zeroscope.analysis.systems.base import Provider, Wording
from zeroscope.analysis.systems.registry import PROVIDERS
from zeroscope.trace.catalog import Parameter
from zeroscope.trace.events import AnyDetail, Event, Kind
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


class Rule:
    """Takes a rank's `USE` and `FACT` events in order, then one rank's after another's."""

    doc: ClassVar[KindDoc]
    takes: ClassVar[tuple[type, ...]] = ()
    """The types of detail that `see` is shown."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.by_cause = EvidenceTable()

    def see(self, event: Event) -> bool:
        """True if the event is this rule's alone, so that later rules are not shown it."""
        return False

    def minds_order(self, detail: AnyDetail) -> bool:
        """False if `see` judges an event with this detail by itself, and at most counts it or notes the latest."""
        return True

    def drafts(self) -> Iterator[Draft]:
        """The findings so far. It may be asked again after more events."""
        for evidence in self.by_cause.values():
            yield self.draft(evidence)

    def draft(self, evidence: Evidence) -> Draft:
        raise NotImplementedError

    def count(self, event: Event, *key: Hashable) -> bool:
        """File an event on a weight under its model and its line, or under `key`."""
        place = key or self.context.line(event.stack)
        evidence = self.by_cause[self.context.weight(event).model, is_allowed(event), *place]
        evidence.add(event, times=self.context.repeats)
        return True

    def provider(self, event: Event) -> Provider:
        """The provider of the system that holds the event's weight."""
        return PROVIDERS[self.context.weight(event).system]

    def worded(self, evidence: Evidence, severity: Severity, wording: Wording, **more: Any) -> Draft:
        title, label, why, advice = wording
        return self.make(evidence, severity, title, label=label, why=why, advice=advice, **more)

    def names(self, evidence: Evidence) -> list[str]:
        return [weight.name for weight in self._weights(evidence)]

    def _weights(self, evidence: Evidence) -> list[Parameter]:
        events = (*evidence.lasts.values(), *evidence.firsts.values())
        named = {event.subject: self.context.weight(event) for event in events if event.kind is Kind.USE}
        return [named.get(weight) or self.context.catalog.parameters[weight] for weight in evidence.weights]

    def _times(self, evidence: Evidence) -> int:
        """How often the line ran on one rank, whoever called it and however many weights it touched."""
        runs: Counter[Hashable] = Counter()
        for (rank, weights, stack, action), count in evidence.occurrences.items():
            frames = self.context.frames(stack)
            site = max((index for index, frame in enumerate(frames) if frame.user), default=0)
            runs[rank, weights, frames[site:], action] += count
        return max(runs.values(), default=1)

    def make(
        self, evidence: Evidence, severity: Severity, title: str, stack: int | None = None, *, why: Why, **more: Any
    ) -> Draft:
        context, first = self.context, evidence.first
        stack = first.stack if stack is None else stack
        weights = self._weights(evidence)
        fields: dict[str, Any] = {
            "ranks": tuple(sorted(evidence.firsts)),
            "model": context.catalog.models[weights[0].model].label if weights else None,
            "parameters": tuple(dict.fromkeys(name for weight in weights for name in weight.names or (weight.key,))),
            "site": context.site(stack),
            "stack": context.frames(stack),
            "cause": why.cause,
            "why": why.text,
            "step": first.step,
            "count": evidence.count,
            "times": self._times(evidence),
            "moments": tuple(Moment(rank, event.position) for rank, event in sorted(evidence.firsts.items())),
            "parameter_ids": tuple(evidence.weights),
            "repaired": context.was_repaired(first.detail),
        }
        return Draft(Finding(self.doc.name, severity, title, **{**fields, **more}), evidence, is_allowed(first))

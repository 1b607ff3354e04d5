"""The rules inside a running rank, for findings that must be known as they happen."""

from __future__ import annotations

from collections.abc import Iterable

from zeroscope.analysis.context import Context
from zeroscope.analysis.rule_set import RuleSet
from zeroscope.analysis.rules.base import Draft
from zeroscope.trace.events import (
    Access,
    Engine,
    Event,
    Fate,
    FlatStep,
    GradientUse,
    Replacement,
    Unsharded,
    Untrained,
    Use,
    WriteFate,
)
from zeroscope.trace.run import About, Catalog
from zeroscope.trace.verdict import Finding, Severity


def _identity(draft: Draft) -> object:
    return draft.finding.kind, draft.finding.severity, draft.finding.site, draft.finding.parameter_ids


class OnlineAnalysis:
    def __init__(self, catalog: Catalog, about: About) -> None:
        self._rule_set = RuleSet(Context(catalog, about))
        self._considered: set[object] = set()
        self._told: set[object] = set()
        self._writes: dict[int, object] = {}
        """What the last write to each weight was like."""
        self._first_position = 0
        self._earlier: set[object] = set()

    def recall(self, events: Iterable[Event]) -> None:
        """Take in a session's earlier cells. Their findings are told again only when they happen again."""
        for event in events:
            self._rule_set.see(event)
            self._first_position = event.position + 1
        self._earlier = set(map(_identity, self._rule_set.drafts()))

    def see(self, event: Event) -> Finding | None:
        """The error or warning that this `USE` or `FACT` event shows for the first time."""
        self._rule_set.see(event)
        detail = event.detail
        if isinstance(detail, Use):
            silent = detail.access is Access.ASK
            signature: object = (event.stack, detail.access, detail.state, detail.route, detail.guard, detail.allowed)
            if detail.access is Access.WRITE:
                self._writes[event.subject] = signature
        elif isinstance(detail, WriteFate):
            # One release settles the writes of many lines. Kept writes are all alike, and a large model has thousands.
            weight = None if detail.fate is Fate.KEPT else event.subject
            silent, signature = False, (event.stack, detail, weight, self._writes.get(event.subject))
        else:
            silent = not isinstance(detail, (Replacement, Unsharded, Engine, GradientUse, Untrained, FlatStep))
            signature = (event.stack, detail)
        if silent or signature in self._considered:
            return None
        self._considered.add(signature)
        for draft in self._rule_set.drafts():
            finding, lasts = draft.finding, draft.evidence.lasts.values()
            is_old = lasts and all(last.position < self._first_position for last in lasts)
            if is_old and _identity(draft) in self._earlier:
                continue
            key = (finding.model, (finding.site.file, finding.site.line) if finding.site else None)
            if finding.severity is not Severity.NOTE and key not in self._told and not self._rule_set.sets_aside(draft):
                self._told.add(key)
                return finding
        return None

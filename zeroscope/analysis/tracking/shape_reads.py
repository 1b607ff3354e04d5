"""Tells a reader that takes a placeholder's size for the weight's from one that knows better."""

from __future__ import annotations

import re
from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Event

_SHOWN = re.compile(r"\s*(print|display|(\w+\.)?(debug|info|warning|print))\(")
_ASKS = re.compile(r"\bds_(shape|numel)\b")
_BRANCH = re.compile(r"\b(if|elif|else|assert)\b")


def is_only_looking(frame: Frame) -> bool:
    """The size is tested for zero or shown as it is, so nothing takes it for the weight's."""
    shown = bool(_SHOWN.match(frame.text)) or frame.text.strip() == frame.text[frame.column : frame.end_column]
    return frame.tests_for_empty or (shown and "sum(" not in frame.text) or bool(_ASKS.search(frame.text))


class ShapeReads:
    """Holds each read of a size until it is clear that the reader does not go on to ask DeepSpeed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: dict[tuple[int, int], list[Event]] = {}
        self._asked: dict[tuple[int, int], Event] = {}
        self._unaware = EvidenceTable()

    def ask(self, event: Event) -> None:
        key = (event.rank, event.subject)
        self._asked[key] = event
        self._waiting[key] = [read for read in self._waiting.get(key, ()) if not self._near(read, event)]

    def read(self, event: Event) -> None:
        key = (event.rank, event.subject)
        ask = self._asked.get(key)
        if ask is not None and self._near(event, ask) and _BRANCH.search(self._context.innermost(ask.stack).text):
            return
        waiting = self._waiting.setdefault(key, [])
        if len(waiting) >= 8:
            self._file(self._unaware, waiting.pop(0))
        waiting.append(event)

    def _near(self, read: Event, ask: Event) -> bool:
        reader = self._context.innermost(read.stack)
        reach = 3 if reader.function.endswith(">") else 8
        return read.step == ask.step and any(
            (frame.file, frame.function) == (reader.file, reader.function) and abs(frame.line - reader.line) <= reach
            for frame in self._context.frames(ask.stack)[-3:]
        )

    def _file(self, by_cause: EvidenceTable, event: Event) -> None:
        by_cause[self._context.weight(event).model, is_allowed(event), event.stack].add(event)

    def unaware(self) -> Iterator[Evidence]:
        """The reads that no question followed, one set for each stack."""
        by_cause = EvidenceTable()
        for key, evidence in self._unaware.items():
            by_cause[key].absorb(evidence)
        for event in sorted((read for reads in self._waiting.values() for read in reads), key=lambda read: read[:2]):
            self._file(by_cause, event)
        return iter(by_cause.values())

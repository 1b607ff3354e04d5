"""Tells a reader that takes a placeholder's size for the weight's from one that knows better."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence, EvidenceTable, is_allowed
from zeroscope.analysis.explain import uses
from zeroscope.syntax.emptiness import TRUE_SIZES
from zeroscope.trace.events import Event, Reading


class ShapeReads:
    """Holds the reads of sizes, as the question for the true size that excuses one may come later."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reads = EvidenceTable()
        """By rank, weight and stack."""
        self._asks: dict[tuple[int, int], set[int]] = {}
        """For a rank and a weight, the stacks that asked for its true size."""

    def ask(self, event: Event) -> None:
        if uses.use_of(event).operator in TRUE_SIZES:
            self._asks.setdefault((event.rank, event.subject), set()).add(event.stack)

    def read(self, event: Event) -> None:
        self._reads[event.rank, event.subject, event.stack, is_allowed(event)].add(event)

    def _is_excused(self, read: Event) -> bool:
        context, asks = self._context, self._asks.get((read.rank, read.subject), ())
        reader, reading = context.innermost(read.stack), uses.likely_reading(uses.use_of(read))
        if reading is Reading.PAIRED:
            return bool(asks) or context.run is None
        if reader.user and uses.use_of(read).reading is Reading.TAKEN:
            return False
        # A test for emptiness, a library or a line with no source, and a question from the same code.
        return any(
            (frame.file, frame.function) == (reader.file, reader.function)
            and (frame.line == reader.line or not reader.user or reading is Reading.TESTED)
            for stack in asks
            for frame in context.frames(stack)[-3:]
        )

    def unaware(self) -> Iterator[Evidence]:
        """The reads that nothing excuses, one set for each stack."""
        by_stack = EvidenceTable()
        for evidence in self._reads.values():
            read = evidence.first
            if not self._is_excused(read):
                by_stack[self._context.weight(read).model, is_allowed(read), read.stack].absorb(evidence)
        return iter(by_stack.values())

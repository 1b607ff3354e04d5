"""What the code that touched a weight did with the result: as recorded, or for an older trace from its source."""

from __future__ import annotations

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import uses
from zeroscope.syntax.reach import reach
from zeroscope.syntax.readings import follow, reading_of, through_callers, value_read
from zeroscope.syntax.tree import COMPREHENSIONS, called, stored
from zeroscope.trace.events import KEPT_COPIES, Event, Reading


class Readers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._parsed: dict[tuple[int, str], tuple[Reading, frozenset[int]]] = {}

    def is_known(self, event: Event) -> bool:
        """Capture has judged the reader, or its file is in the trace."""
        file = self._context.innermost(event.stack).file
        return uses.use_of(event).reading is not Reading.UNKNOWN or file in self._context.catalog.sources

    def reading(self, event: Event) -> Reading:
        return uses.use_of(event).reading or self._from_source(event)[0]

    def reaches(self, event: Event) -> frozenset[int]:
        use = uses.use_of(event)
        return frozenset(use.reaches) if use.reaches or use.reading else self._from_source(event)[1]

    def is_kept_copy(self, event: Event) -> bool:
        """The touched copy was made to be kept, and is no cast on the way to a computation."""
        use, context = uses.use_of(event), self._context
        if use.copied_by:
            return use.copied_by in KEPT_COPIES
        maker = context.innermost(use.origin_stack)
        if maker.is_in("copy") or (found := stored(maker, context.catalog.sources)) is None:
            return maker.is_in("copy")
        return any(called(node) in (*KEPT_COPIES, "copy") for node in (found[1], *found[0].above(found[1])))

    def _from_source(self, event: Event) -> tuple[Reading, frozenset[int]]:
        key = (event.stack, uses.use_of(event).operator)
        if key not in self._parsed:
            self._parsed[key] = self._parse(*key)
        return self._parsed[key]

    def _parse(self, stack: int, operator: str) -> tuple[Reading, frozenset[int]]:
        frames, sources = self._context.frames(stack)[::-1], self._context.catalog.sources
        reader = self._context.innermost(stack)
        if operator == "ds_status" and reader.file not in sources and not (reader.user and reader.text):
            return Reading.TESTED, frozenset()
        if (found := stored(reader, sources)) is None:
            return Reading.TAKEN, frozenset()
        if (value := value_read(operator, found[1])) is None:
            return Reading.TAKEN, reach(*found)
        outer = [frame for frame in frames if frame.name not in COMPREHENSIONS][1:]
        flows = through_callers(follow(*found, value), (stored(frame, sources) for frame in outer))
        reading = reading_of(end for flow in flows for end in flow.ends)
        return reading, reach(*found) if reading is Reading.TAKEN else flows[0].checks

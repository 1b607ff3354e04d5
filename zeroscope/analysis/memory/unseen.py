"""What a dry run cannot show, and where it made something up."""

from __future__ import annotations

from collections.abc import Iterator

from zeroscope.analysis.context import Context
from zeroscope.analysis.memory.batches import Batches
from zeroscope.analysis.memory.facts import MemoryFacts
from zeroscope.trace.events import Answer

_MOST_LINES = 8
_MADE_UP = {
    Answer.VALUE: "True values, which a dry run does not have. The program got dummy values at {}.",
    Answer.CHOICE: (
        "Choices that depend on values, such as routing to experts. They were spread evenly at {}; uneven routing "
        "needs more memory."
    ),
    Answer.SIZE: "Sizes that depend on values. They were computed from made-up values at {}.",
}


def _made_up(context: Context, facts: MemoryFacts, answer: Answer) -> list[str]:
    places: dict[str, dict[str, None]] = {}
    for event, asked in facts.asked:
        if asked.answer is answer and (site := context.site(event.stack)) is not None:
            inner = context.innermost(event.stack)
            library = "" if inner.user else f" in {inner.place.partition('/')[0]}"
            places.setdefault(site.place, {})[f"`{asked.operator}`{library}"] = None
    return [f"{place} ({', '.join(list(operators)[:3])})" for place, operators in places.items()]


def sentences(context: Context) -> Iterator[str]:
    facts = context.tracker(MemoryFacts)
    if context.run is not None and context.tracker(Batches).has_longest_rows:
        yield "The data's own first batches. Rows vary in length, so the first two steps were given the longest."
    needs_real_run = (
        "Faults that show only in values, such as uninitialised memory or a write that the optimizer overwrites, "
        "need a real run."
    )
    if context.about.world_size > 1:
        yield (
            "Only rank 0 was simulated, so hangs, differences between ranks and code that only other ranks run are "
            f"not seen. {needs_real_run}"
        )
    else:
        yield needs_real_run
    for answer, sentence in _MADE_UP.items():
        if places := _made_up(context, facts, answer):
            more = [f"{len(places) - _MOST_LINES:,} more"] if len(places) > _MOST_LINES else []
            yield sentence.format("; ".join([*places[:_MOST_LINES], *more]))

"""Links each rank's exception to the finding that led to it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.rules.base import Draft
from zeroscope.trace.catalog import innermost_user_frame
from zeroscope.trace.events import Access, Event, Raised, Replacement, Use
from zeroscope.trace.verdict import Label, Moment, Place, Severity

_TENSOR_ERRORS = ("RuntimeError", "IndexError", "ValueError", "AssertionError", "CheckpointError")
_SIZES = re.compile(
    r"\b0\b|0x\d|\dx0|empty|zero|\b\d-?D\b|dimension|\bsize\b|shape|values to unpack|out of range", re.I
)
_HARMLESS = ("lucky-use", "not-sharded", "rank-divergence")


def speaks_of_sizes(raised: Raised) -> bool:
    """An exception of the sort that an empty tensor leads to. It links a use to its end, and detects nothing."""
    if raised.out_of_memory or raised.in_collective:
        return False
    sized = raised.type_name in _TENSOR_ERRORS and (not raised.message or _SIZES.search(raised.message))
    return bool(sized) or raised.type_name == "ZeroDivisionError"


def headline(raised: Raised) -> str:
    lines = [line.strip() for line in raised.message.strip().splitlines()]
    text = " ".join(lines[:2]) if lines and lines[0].endswith(":") else "".join(lines[:1])
    text = text if len(text) <= 240 else f"{text[:239]}…"
    return f"{raised.type_name}: {text}" if text else raised.type_name


def _closeness(context: Context, draft: Draft, end: Event, raised: Raised) -> int:
    """2 when the misuse itself raised, 1 when it plausibly led there, 0 when not."""
    last = draft.evidence.lasts.get(end.rank)
    if last is None or draft.finding.severity is Severity.NOTE or draft.finding.kind in _HARMLESS:
        return 0
    if isinstance(last.detail, Replacement):
        return int(last.step == end.step and raised.type_name in (*_TENSOR_ERRORS, "AttributeError", "KeyError"))
    if not isinstance(last.detail, Use) or last.detail.repaired:
        return 0
    use, ours, theirs = last.detail, context.frames(last.stack), context.frames(end.stack)
    inner = context.innermost(end.stack)
    if last.step == end.step and not raised.out_of_memory:
        if any((frame.file, frame.line) == (inner.file, inner.line) for frame in ours[-3:]):
            return 2
        if ours and ours[-1] in theirs:
            return 2
        if use.access in (Access.BACKWARD, Access.MIX) and raised.type_name in _TENSOR_ERRORS:
            return 2
    lingers = use.access in (Access.SHAPE, Access.SAVE, Access.COPY)
    return int((last.step == end.step or lingers) and speaks_of_sizes(raised))


def _link_signals(context: Context, drafts: list[Draft]) -> Iterator[int]:
    """The ranks that a fatal signal ended at the very line of their last misuse, as a read of freed memory does."""
    for rank in context.run.ranks if context.run else ():
        site = innermost_user_frame(rank.fault)
        if site is None or rank.exit is None:
            continue
        for draft in drafts:
            last = draft.evidence.lasts.get(rank.rank)
            misused = last is not None and isinstance(last.detail, Use) and draft.finding.severity is Severity.ERROR
            if last and misused and context.line(last.stack) == (site.file, site.line):
                _add_end(draft, Place(Label.LED_TO, rank.exit.signal, site))
                yield rank.rank


def _add_end(draft: Draft, end: Place) -> None:
    finding = draft.finding
    if not any(place.label == Label.LED_TO for place in finding.places):
        draft.finding = structs.replace(finding, severity=Severity.ERROR, places=(*finding.places, end))


def link(context: Context, drafts: list[Draft]) -> set[int]:
    """Add `led to` to the findings that explain an exception. Returns the ranks that are explained."""
    explained: set[int] = set()
    for rank, (end, raised) in sorted(context.raised.items()):
        scored = [(3 if rank in draft.explains else _closeness(context, draft, end, raised), draft) for draft in drafts]
        # An error outweighs a warning, and of two errors the earlier is the root.
        score, draft = max(
            scored,
            default=(0, None),
            key=lambda pair: (pair[0], pair[1].finding.severity is Severity.ERROR, -pair[1].evidence.time),
        )
        if draft is None or not score:
            continue
        explained.add(rank)
        _add_end(draft, Place(Label.LED_TO, headline(raised), context.site(end.stack), Moment(rank, end.position)))
    explained.update(_link_signals(context, drafts))
    return explained.union(*(draft.explains for draft in drafts))

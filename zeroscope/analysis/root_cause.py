"""Links each rank's exception to the finding that led to it."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain import uses
from zeroscope.analysis.rules.base import Draft
from zeroscope.privacy.shortening import shorten
from zeroscope.trace.catalog import Frame, innermost_user_frame
from zeroscope.trace.events import Access, Event, Held, Raised, Reading, Replacement, Use
from zeroscope.trace.verdict import Label, Moment, Place, Severity

_TENSOR_ERRORS = ("RuntimeError", "IndexError", "ValueError", "AssertionError", "CheckpointError")
SIZE_ERRORS = (*_TENSOR_ERRORS, "ZeroDivisionError")
"""The classes of exception that an empty tensor or a size of zero can lead to."""
ENGINES = ("deepspeed", "torch.distributed", "torch.nn.parallel", "torch.optim", "torch.autograd")
_HARMLESS = ("lucky-use", "not-sharded", "rank-divergence")


class Link(IntEnum):
    """How a misuse and an exception are related. Below `FOLLOWS`, the exception stays a `crash` of its own."""

    NONE = 0
    POSSIBLE = 1
    """Nothing rules it out."""
    LIKELY = 2
    """The expression that raised held an empty tensor, and it is not known where that tensor came from."""
    FOLLOWS = 3
    """What the misuse gave reached the expression that raised."""
    SAME = 4
    """The misuse itself raised."""
    KNOWN = 5
    """The rule has said so."""


def headline(raised: Raised) -> str:
    lines = [line.strip() for line in raised.message.strip().splitlines()]
    text = " ".join(lines[:2]) if lines and lines[0].endswith(":") else "".join(lines[:1])
    text = shorten(text, 240)
    return f"{raised.type_name}: {text}" if text else raised.type_name


def _same_line(first: Frame, other: Frame) -> bool:
    return (first.file, first.line) == (other.file, other.line)


def _encloses(outer: Frame, inner: Frame) -> bool:
    return _same_line(outer, inner) and outer.column <= inner.column and inner.end_column <= outer.end_column


def _raised_itself(context: Context, misuse: Event, use: Use, end: Event, raised: Raised) -> bool:
    ours, theirs = context.frames(misuse.stack), context.frames(end.stack)
    if misuse.step != end.step or not ours or not theirs:
        return False
    if ours[-1] in theirs or (use.access in (Access.BACKWARD, Access.MIX) and raised.type_name in _TENSOR_ERRORS):
        return True
    if raised.type_name not in (*SIZE_ERRORS, "TypeError"):
        return False
    if use.access is not Access.SHAPE:
        return any(_same_line(frame, theirs[-1]) for frame in ours[-3:])
    # Torch's loader collects its complaints about sizes, and raises them at the end of the same call.
    calls = [(frame.file, frame.function) for frame in ours if frame.file == ours[-1].file]
    if ours[-1].is_in("torch") and (theirs[-1].file, theirs[-1].function) in calls:
        return context.site(misuse.stack) == context.site(end.stack)
    if uses.likely_reading(use) is Reading.TAKEN:
        return any(_encloses(frame, ours[-1]) for frame in theirs)
    return raised.type_name == "IndexError" and _encloses(theirs[-1], ours[-1])


def of_use(context: Context, misuse: Event, end: Event, raised: Raised) -> Link:
    use = misuse.detail
    if not isinstance(use, Use) or use.repaired or raised.out_of_memory:
        return Link.NONE
    if _raised_itself(context, misuse, use, end, raised):
        return Link.SAME
    if raised.in_collective or raised.type_name not in SIZE_ERRORS:
        return Link.NONE
    reader, inner = context.innermost(misuse.stack), context.innermost(end.stack)
    lines = set(use.reaches)
    lines -= {reader.line} if misuse.step != end.step else set()  # that line has run anew since
    reached = [frame for frame in context.frames(end.stack) if frame.file == reader.file and frame.line in lines]
    if inner in reached and not raised.operator:  # a check of the value, or an index into it
        return Link.FOLLOWS
    if use.access is Access.SHAPE and uses.likely_reading(use) is not Reading.TAKEN:
        return Link.NONE
    divided = raised.type_name == "ZeroDivisionError"
    if reached and (divided or raised.held is not Held.NOTHING_EMPTY):
        return Link.FOLLOWS
    if misuse.step != end.step and use.access not in (Access.SHAPE, Access.SAVE, Access.COPY):
        return Link.NONE
    # Autograd refuses the gradient of a placeholder that went into the loss.
    if use.needs_grad and use.access is Access.READ and inner.is_in("torch.autograd") and (reached or use.module >= 0):
        return Link.FOLLOWS
    # With no source, the class of the exception is all that there is to go by.
    if divided and use.access is Access.SHAPE and raised.held is Held.UNKNOWN and use.reading is Reading.UNKNOWN:
        return Link.FOLLOWS
    if raised.held is Held.EMPTY_TENSOR:
        return Link.LIKELY
    return Link.POSSIBLE if reached or divided or raised.held is Held.UNKNOWN else Link.NONE


def _of_replacement(context: Context, swap: Event, detail: Replacement, end: Event, raised: Raised) -> Link:
    if swap.step != end.step or raised.type_name not in (*_TENSOR_ERRORS, "AttributeError", "KeyError"):
        return Link.NONE
    inner = context.innermost(end.stack)
    if inner.is_in(*ENGINES) or detail.module in context.lineage(raised.module):
        return Link.FOLLOWS
    return Link.POSSIBLE if raised.module >= 0 or not inner.user else Link.NONE


def _of_draft(context: Context, draft: Draft, end: Event, raised: Raised) -> Link:
    last = draft.evidence.lasts.get(end.rank)
    if end.rank in draft.explains:
        return Link.KNOWN
    if last is None or draft.finding.severity is Severity.NOTE or draft.finding.kind in _HARMLESS:
        return Link.NONE
    if last == end:
        return Link.LIKELY
    if isinstance(last.detail, Replacement):
        return _of_replacement(context, last, last.detail, end, raised)
    return of_use(context, last, end, raised)


def _link_signals(context: Context, drafts: list[Draft]) -> Iterator[int]:
    """The ranks that a fatal signal ended at the very line of their last misuse, as a read of freed memory does."""
    if context.run is None:
        return
    for rank in context.run.ranks:
        site = innermost_user_frame(rank.fault)
        if site is None or rank.exit is None:
            continue
        for draft in drafts:
            last = draft.evidence.lasts.get(rank.rank)
            misused = last is not None and isinstance(last.detail, Use) and draft.finding.severity is Severity.ERROR
            if last and misused and context.line(last.stack) == (site.file, site.line):
                _add_end(draft, Place(Label.LED_TO, rank.exit.signal, site))
                yield rank.rank


def _add_end(draft: Draft, end: Place, is_error: bool = True) -> None:
    finding = draft.finding
    if not any(place.label in (Label.LED_TO, end.label) for place in finding.places):
        places = [place for place in finding.places if place.label != Label.MAY_HAVE_LED_TO]
        severity = Severity.ERROR if is_error else finding.severity
        draft.finding = structs.replace(finding, severity=severity, places=(*places, end))


def link(context: Context, drafts: list[Draft]) -> set[int]:
    """Add `led to` to the findings that explain an exception. Returns the ranks that are explained."""
    explained: set[int] = set()
    for rank, (end, raised) in sorted(context.raised.items()):
        scored = [(_of_draft(context, draft, end, raised), draft) for draft in drafts]
        # An error outweighs a warning, and of two errors the earlier is the root.
        score, draft = max(
            scored,
            default=(Link.NONE, None),
            key=lambda pair: (pair[0], pair[1].finding.severity is Severity.ERROR, -pair[1].evidence.time),
        )
        if draft is None or not score:
            continue
        label = Label.LED_TO if score >= Link.FOLLOWS else Label.MAY_HAVE_LED_TO
        place = Place(label, headline(raised), context.site(end.stack), Moment(rank, end.position))
        _add_end(draft, place, is_error=score >= Link.LIKELY)
        if score >= Link.FOLLOWS:
            explained.add(rank)
    explained.update(_link_signals(context, drafts))
    return explained.union(*(draft.explains for draft in drafts))

"""The parts that findings on a weight's use have in common: its subject and its places."""

from __future__ import annotations

from collections.abc import Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.formatting import names_text
from zeroscope.trace.events import Cause, Event, Kind, Reading, Route, State, Use
from zeroscope.trace.verdict import Moment, Place

_BY = {
    Cause.FORWARD: "by its forward hook",
    Cause.BACKWARD: "by its backward hook",
    Cause.PREFETCH: "by a prefetch",
    Cause.EXTERNAL: "on access, inside the engine's forward",
    Cause.STEP: "by the optimizer step",
    Cause.CHECKPOINT: "for a checkpoint",
    Cause.MANUAL: "by an explicit call",
}
_BIRTHS = (Cause.ZERO_INIT, Cause.INITIALIZE, Cause.FULLY_SHARD, Cause.FSDP1, Cause.PARALLELIZE)
_SEARCHED = 200_000
NUMEL_OPERATORS = ("numel", "nelement", "nbytes")
NDIM_OPERATORS = ("ndim", "dim", "ndimension")


def use_of(event: Event) -> Use:
    assert isinstance(event.detail, Use)
    return event.detail


def is_empty(use: Use) -> bool:
    """The tensor that was touched does not hold the weight's values."""
    return use.route.is_empty(use.state)


def likely_reading(use: Use) -> Reading:
    """Where the reader's source was not found, a size is taken to be used, and a `ds_status` to be tested."""
    return use.reading or (Reading.TESTED if use.operator == "ds_status" else Reading.TAKEN)


def cause_text(cause: Cause) -> str:
    return _BY.get(cause) or f"by `{cause.value}`"


def subject(names: Sequence[str], verb: str = "was") -> str:
    """`a was`, `a and 3 more weights were`."""
    plural = {"was": "were", "is": "are", "has": "have", "differs": "differ"}[verb]
    return f"{names_text(names)} {verb if len(names) == 1 else plural}"


def last_change(context: Context, event: Event, *states: State) -> Moment | None:
    """The latest change of the event's weight into one of these states."""
    if context.run is None:
        return None
    start = max(event.position - _SEARCHED, 0)
    rows = context.run.rank(event.rank).rows[start : event.position]
    for offset in ((rows["kind"] == Kind.STATE) & (rows["subject"] == event.subject)).nonzero()[0][::-1].tolist():
        if getattr(context.catalog.details[rows["detail"][offset]], "state", None) in states:
            return Moment(event.rank, start + offset)
    return None


def taken_earlier(context: Context, use: Use) -> bool:
    """The tensor is a copy of a placeholder that another line had taken, so a gather around the copy is too late."""
    return context.line(use.taken_stack) not in (context.line(use.origin_stack), ("", 0))


def places(context: Context, event: Event) -> tuple[Place, ...]:
    """Where the weight was partitioned or released, where it was last gathered, and where an alias was made."""
    use, found = use_of(event), []
    if use.released_by is not Cause.NONE:
        label = "partitioned" if use.released_by in _BIRTHS else "released"
        moment = last_change(context, event, State.PARTITIONED)
        found.append(Place(label, cause_text(use.released_by), context.site(use.released_stack), moment))
    if use.gathered_by is Cause.NONE:
        found.append(Place("last gathered", "never"))
    else:
        moment = last_change(context, event, State.GATHERED, State.IN_FLIGHT)
        found.append(Place("last gathered", cause_text(use.gathered_by), context.site(use.gathered_stack), moment))
        if use.state is State.PARTITIONED:
            found.reverse()  # into the order in which they happened
    has_placeholders = context.weight(event).capabilities.has_placeholders
    source = ("while the weight was empty" if has_placeholders else "from the shard") if is_empty(use) else ""
    if taken_earlier(context, use):
        found.append(Place("alias taken", source, context.site(use.taken_stack)))
        source = "of that alias"
    if use.route is not Route.DIRECT and context.line(use.origin_stack) not in (context.line(event.stack), ("", 0)):
        label = "copy made" if use.route is Route.EMPTY_COPY else "alias taken"
        found.append(Place(label, source, context.site(use.origin_stack)))
    return tuple(found)


def on_some_ranks(context: Context, evidence: Evidence) -> bool:
    """Other ranks got past this point without doing the same, so a gather here would hang."""
    if context.run is None or len(evidence.firsts) >= min(
        context.weight(evidence.first).shards, len(context.run.ranks)
    ):
        return False
    return any(
        rank.rank not in evidence.firsts and rank.rank not in context.raised for rank in context.run.ranks
    ) or any(raised.in_collective for _, raised in context.raised.values())

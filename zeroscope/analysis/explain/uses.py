"""The parts that findings on a weight's use have in common: what was seen, the places, the code."""

from __future__ import annotations

import re
from collections.abc import Sequence

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.formatting import names_text, shape_text
from zeroscope.analysis.rules.base import Evidence
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Cause, Event, Kind, Route, State, Use
from zeroscope.trace.verdict import Moment, Place

GATHER = "deepspeed.zero.GatheredParameters"
_BY = {
    Cause.FORWARD: "by its forward hook",
    Cause.BACKWARD: "by its backward hook",
    Cause.PREFETCH: "by a prefetch",
    Cause.EXTERNAL: "on access, inside the engine's forward",
    Cause.STEP: "by the optimizer step",
    Cause.CHECKPOINT: "for a checkpoint",
    Cause.MANUAL: "by an explicit call",
}
_BIRTHS = (Cause.ZERO_INIT, Cause.INITIALIZE, Cause.FULLY_SHARD, Cause.PARALLELIZE)
_SEARCHED = 200_000


def use_of(event: Event) -> Use:
    assert isinstance(event.detail, Use)
    return event.detail


def is_empty(use: Use) -> bool:
    """The tensor that was touched does not hold the weight's values."""
    return use.route.is_empty(use.state)


def cause_text(cause: Cause) -> str:
    return _BY.get(cause) or f"by `{cause.value}`"


def subject(names: Sequence[str], verb: str = "was") -> str:
    """`a was`, `a and 3 more weights were`."""
    plural = {"was": "were", "is": "are", "has": "have", "differs": "differ"}[verb]
    return f"{names_text(names)} {verb if len(names) == 1 else plural}"


def seen(context: Context, event: Event) -> str:
    weight = context.weight(event)
    spread = f"1/{weight.shards} on each rank" if weight.shards > 1 else "kept apart as one shard"
    if weight.system is System.FSDP2:
        return f"found the memory of the gathered weight freed; it is {shape_text(weight.shape)}, {spread}"
    return f"saw shape {shape_text(use_of(event).seen)}; the weight is {shape_text(weight.shape)}, {spread}"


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
    if use.route is not Route.DIRECT and context.line(use.origin_stack) not in (context.line(event.stack), ("", 0)):
        label = "copy made" if use.route is Route.EMPTY_COPY else "alias taken"
        found.append(Place(label, "from the placeholder" if is_empty(use) else "", context.site(use.origin_stack)))
    return tuple(found)


def expression(context: Context, evidence: Evidence, stack: int | None = None) -> str:
    """How the user's line spells the weight, or the nearest that can be told."""
    event = evidence.first
    site, weight = context.site(event.stack if stack is None else stack), context.weight(event)
    text = site.text[:400] if site else ""
    attribute = re.escape(weight.name.rpartition(".")[2])
    spelled = list(dict.fromkeys(re.findall(rf"(?<![\w.\]])[A-Za-z_][\w.\[\]-]{{0,120}}\.{attribute}\b", text)))
    label = context.catalog.models[weight.model].label.partition(" ")[0]
    model = "self" if site and f"{label}." in site.function else "model"
    if len(evidence.weights) == 1:
        return spelled[0] if len(spelled) == 1 else f"{model}." + re.sub(r"\.(\d+)", r"[\1]", weight.name).lstrip(".")
    owner = re.search(
        r"(?<![\w.\]])([A-Za-z_][\w.\[\]]{0,120})\.(?:parameters|state_dict|forward|load_state_dict)\(", text
    )
    return f"{owner[1] if owner else model}.parameters()"


def statement(context: Context, stack: int) -> str:
    """The user's line if it is a statement by itself, else an ellipsis."""
    site = context.site(stack)
    text = site.text.strip() if site else ""
    whole = text and not text.startswith(tuple("+-*/@.)")) and not text.endswith((":", ",", "\\"))
    balanced = all(text.count(left) == text.count(right) for left, right in ("()", "[]", "{}"))
    return text if whole and balanced else "..."


def gathered(context: Context, evidence: Evidence, arguments: str = "", stack: int | None = None) -> str:
    """The user's statement inside a gather of the weights that it needs."""
    stack = evidence.first.stack if stack is None else stack
    return f"with {GATHER}({expression(context, evidence, stack)}{arguments}):\n    {statement(context, stack)}"


def on_some_ranks(context: Context, evidence: Evidence) -> bool:
    """Other ranks got past this point without doing the same, so a gather here would hang."""
    if context.run is None or len(evidence.firsts) >= min(
        context.weight(evidence.first).shards, len(context.run.ranks)
    ):
        return False
    return any(
        rank.rank not in evidence.firsts and rank.rank not in context.raised for rank in context.run.ranks
    ) or any(raised.in_collective for _, raised in context.raised.values())


BRANCH = (
    "Only some ranks run this line, and a gather that only they enter hangs. "
    "Gather on every rank, and put the branch inside:"
)


def gathered_around_branch(context: Context, evidence: Evidence, arguments: str = "") -> str:
    test = f"if torch.distributed.get_rank() == {min(evidence.firsts)}:"
    head, _, body = gathered(context, evidence, arguments).partition("\n")
    return f"{head}\n    {test}\n    {body}"

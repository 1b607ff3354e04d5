"""The exception with which DeepSpeed refuses to gather a weight that an open block already holds."""

from __future__ import annotations

from msgspec import structs

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.explain.transformers import BUILD_FIRST
from zeroscope.formatting import names_text
from zeroscope.trace.catalog import ParameterId
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Event, GatherContext, Kind
from zeroscope.trace.verdict import Advice, Finding, Moment, Place

_ONE_BLOCK = Advice(
    "Gather each weight in one block at a time: leave it out of the inner block, or end the outer block first. If the "
    "inner block writes, give its `modifier_rank` to the outer one."
)


def _overlap(context: Context, end: Event) -> tuple[Event, list[ParameterId]] | None:
    """The open block that holds some weights of the block whose start raised, and those weights."""
    assert context.run is not None
    rank, raised_in = context.run.rank(end.rank), context.innermost(end.stack)
    if raised_in.function != "GatheredParameters.__enter__" or not raised_in.is_in("deepspeed"):
        return None
    blocks: list[tuple[Event, GatherContext]] = []
    found = None
    for event in context.run.events(rank, rank.positions(Kind.FACT)):
        if isinstance(block := event.detail, GatherContext) and block.entering:
            shared = [(outer, [one for one in block.parameters if one in held.parameters]) for outer, held in blocks]
            found = next((pair for pair in shared if pair[1]), None)
            blocks.append((event, block))
        elif isinstance(block, GatherContext):
            ended = [pair for pair in blocks if pair[1].parameters == block.parameters][-1:]
            blocks = [pair for pair in blocks if pair not in ended]
    return found


def reword(context: Context, finding: Finding) -> Finding:
    """For a `crash`."""
    end = next((context.raised[rank][0] for rank in finding.ranks if rank in context.raised), None)
    if end is None or context.run is None or (found := _overlap(context, end)) is None:
        return finding
    outer, numbers = found
    weights = [context.catalog.parameters[number] for number in numbers]
    opener, inner = context.innermost(outer.stack), context.frames(end.stack)[-2:][0]
    in_library = opener.is_in("transformers") and inner.is_in("transformers")
    by = f". Transformers opens both, in `{opener.name}` and in `{inner.function}`" if in_library else ""
    why = because(FindingCause.NESTED_GATHER, by=by)
    text = f"{names_text([weight.name for weight in weights])}, by the outer block"
    return structs.replace(
        finding,
        model=context.catalog.models[weights[0].model].label,
        parameters=tuple(name for weight in weights for name in weight.names),
        parameter_ids=tuple(numbers),
        cause=why.cause,
        why=why.text,
        places=(
            Place("gathered", text, opener if in_library else context.site(outer.stack), Moment(*outer[:2])),
            *finding.places,
        ),
        advice=(BUILD_FIRST if in_library else _ONE_BLOCK,),
    )

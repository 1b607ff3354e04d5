"""Events in plain sentences."""

import typing

import pytest

from tests.support.synthetic import synthetic
from zeroscope.analysis.explain.event_text import sentences, tell
from zeroscope.trace import events
from zeroscope.trace.events import Access, Call, Cause, Change, Event, GatherContext, Kind, Raised, State, Use

RUN, _ = synthetic(blocks=1)


def told(kind, subject, detail):
    return tell(RUN, Event(1, 0, 0, kind, subject, detail, -1, 7))


@pytest.mark.parametrize(
    ("kind", "subject", "detail", "sentence"),
    [
        (
            Kind.STATE, 0, Change(State.GATHERED, Cause.FORWARD),
            "gathers `blocks.0.up.weight`, 65.5 kB from 2 shards, because its forward is about to run",
        ),
        (
            Kind.STATE, 1, Change(State.PARTITIONED, Cause.ZERO_INIT),
            "cuts `blocks.0.up.bias` into 2 shards and keeps one, in `zero.Init`",
        ),
        (Kind.ENTER, 0, Call(((),)), "starts the forward of `Net` on []"),
        (Kind.EXIT, 3, Call(backward=True), "ends the backward of `blocks.0.up`"),
        (
            Kind.USE, 1, Use(Access.READ, "pow", State.PARTITIONED, seen=(0,)),
            "reads `blocks.0.up.bias` with `pow` while it is partitioned: it sees shape [0], and the weight is [256]",
        ),
        (
            Kind.FACT, -1, GatherContext((0, 1, 2), True, 0),
            "enters a `GatheredParameters` block of `blocks.0.up.weight` and 2 more weights that keeps what rank 0 "
            "writes",
        ),
        (Kind.FACT, -1, Raised("KeyError", "{rank} {x:y}"), "raises `KeyError`: {rank} {x:y}"),
    ],
)  # fmt: skip
def test_a_sentence_gives_what_happened_and_why(kind, subject, detail, sentence):
    assert told(kind, subject, detail) == f"rank 1 {sentence}"


def test_every_type_of_event_has_a_sentence_of_its_own():
    run, _ = synthetic(blocks=1)
    types = typing.get_args(events.AnyDetail)
    run.catalog.details = [type(one.__name__, (), {})() for one in types]
    covered = {template.partition("|")[0].partition("&")[0] for template in sentences(run)}
    assert covered == {"", *(f"type={one.__name__}" for one in types)}


def test_no_event_is_left_with_a_blank_or_the_fallback():
    for sentence in (tell(RUN, event) for event in RUN.events(RUN.ranks[0])):
        assert not any(part in sentence for part in ("{", "null", "records an event"))

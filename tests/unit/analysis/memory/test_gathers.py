"""The notes on a run that is needlessly large or slow."""

import pytest

from tests.support.builder import Job, advice, library, line
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Cause, EngineName, OrderDropped, Phase

LAYERS = {f"layer{number}.weight": (200, 200) for number in range(4)}


def sharded(weights=LAYERS, reuse=10**9, prefetch=0):
    job = Job(weights=weights, engine=False)
    zero = {"stage3_max_reuse_distance": reuse, "stage3_prefetch_bucket_size": prefetch}
    job.engine(EngineName.DEEPSPEED, 2, stage=3, config={"zero_optimization": zero})
    return job


def forward(job, at=10, releases=True, weights=LAYERS, cause=Cause.FORWARD):
    for name in weights:
        job.enter(name.removesuffix(".weight"), at)
        job.gather(name, at, cause)
        if releases:
            job.release(name, at)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({}, "stage3_max_reuse_distance"), ({"reuse": 0, "prefetch": 10**7}, "stage3_prefetch_bucket_size")],
)
def test_a_resident_model_is_blamed_on_the_setting_that_is_large_enough(settings, cause):
    forward(job := sharded(**settings), releases=False)
    note = job.finding()
    assert (note.kind, note.severity) == ("not-sharded", "note")
    assert note.title == f"most of Net (640 kB) stays gathered at once, because `{cause}` is large for this model"


def test_no_note_where_the_settings_are_not_why_or_it_does_not_matter():
    forward(released := sharded())
    forward(by_hand := sharded(), releases=False, cause=Cause.CONTEXT)
    forward(frugal := sharded(reuse=0), releases=False)
    forward(tiny := sharded(dict.fromkeys(LAYERS, (8, 8))), releases=False)
    forward(lopsided := sharded(LAYERS | {"layer0.weight": (900, 900)}), releases=False)
    assert [job.found() for job in (released, by_hand, frugal, tiny, lopsided)] == [[]] * 5


@pytest.mark.parametrize(("drops", "steps", "noted"), [((1, 3), 5, True), ((1,), 2, False), ((3, 9), 12, False)])
def test_an_order_that_is_lost_now_and_then_is_no_note(drops, steps, noted):
    job = sharded()
    for step in range(steps):
        job.phase(Phase.FORWARD)
        if step in drops:
            job.fact(OrderDropped(job.module_id("layer2")), 12)
        job.step()
    assert job.found() == [("needless-gather", "note", (), (0, 1), 12)] * noted
    assert not noted or "in 2 of 5 steps, first when `layer2` ran" in job.finding().title


@pytest.mark.parametrize(("system", "cure"), [(System.ZERO3, "GatheredParameters"), (System.FSDP2, "reshard_after")])
def test_generate_gathers_for_each_token(system, cure):
    job = Job(system, weights=LAYERS)
    for _ in range(6):
        forward(job, (line(30), library("GenerationMixin.generate")))
    note = job.finding()
    assert (note.kind, note.site.line) == ("needless-gather", 30) and "640 kB of Net 6 times" in note.title
    assert cure in advice(note)


def test_an_evaluation_loop_and_a_model_that_stays_gathered_are_no_note():
    evaluation, kept = Job(weights=LAYERS), Job(weights=LAYERS)
    for token in range(20):
        forward(evaluation)
        if token % 5:
            for name in LAYERS:
                kept.enter(name.removesuffix(".weight"), (line(30), library("generate")))
        else:
            forward(kept, (line(30), library("generate")))
    assert evaluation.found() == kept.found() == []

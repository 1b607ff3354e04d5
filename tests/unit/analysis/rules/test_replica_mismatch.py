"""`replica-mismatch`: replicas of a weight differ across ranks, in shape or in value."""

import pytest

from tests.support.builder import Job, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Bypass, Purpose, Replica


def sides(finding):
    return [(side.ranks, side.text) for side in finding.sides]


def step_to(job, step, digests, weight="head.weight"):
    """An optimizer step at line 30, after which the ranks' copies have these digests."""
    job.step(at=30)
    for rank, digest in enumerate(digests):
        job.on(rank).fact(Replica(job.group(), (8, 32), step, digest), 30, weight)


def test_shapes_that_differ_explain_the_exception_of_every_rank():
    job = Job(System.REPLICATED, ranks=3)
    job.on(0, 2).fact(Replica(job.group(), (8, 32)), 4, "head.weight")
    job.on(1).fact(Replica(job.group(), (9, 32)), 6, "head.weight")
    job.raises("RuntimeError", at=10)
    assert job.found() == [("replica-mismatch", "error", ("head.weight",), (0, 1, 2), 6)]
    assert sides(job.finding()) == [((0, 2), "has shape [8, 32]"), ((1,), "has shape [9, 32]")]


def test_a_weight_that_one_rank_lacks_is_a_mismatch():
    job = Job(System.REPLICATED)
    job.fact(Replica(job.group(), (32, 16)), 3, "body.weight")
    job.on(0).fact(Replica(job.group(), (8, 32)), 4, "head.weight")
    assert job.found() == [("replica-mismatch", "error", ("head.weight",), (0, 1), 4)]
    assert sides(job.finding())[1] == ((1,), "does not train this weight")


def test_replicas_are_compared_only_within_their_group():
    job = Job(System.REPLICATED, ranks=4)
    for ranks, digest in [((0, 1), "a"), ((2, 3), "b")]:
        job.on(*ranks).fact(Replica(job.group(digest, ranks), (8, 32), 1, digest), 30, "head.weight")
    assert job.found() == []


def test_drift_is_reported_for_the_first_step_that_shows_it():
    job = Job(System.REPLICATED)
    step_to(job, 1, "aa")
    assert job.found() == []
    step_to(job, 2, "bc")
    step_to(job, 3, "de", "body.weight")
    assert job.found() == [("replica-mismatch", "error", ("head.weight",), (0, 1), 30)]
    assert job.finding().places[0].text == "after 2 optimizer steps"


def test_drift_after_a_call_around_the_wrapper_is_blamed_on_that_call():
    job = Job(System.REPLICATED)
    job.fact(Bypass(job.module_id("Net")), at=20)
    assert job.found() == []
    step_to(job, 1, "ab")
    assert job.found() == [("replica-mismatch", "error", ("head.weight",), (0, 1), 20)]
    assert places(job.finding()) == {"first differed": 30, "wrapped": 2}


@pytest.mark.parametrize(
    ("purpose", "cause"), [(Purpose.GRADIENTS, "the gradients were averaged"), (Purpose.UNKNOWN, "no backward")]
)
def test_the_cause_of_drift_depends_on_whether_gradients_were_averaged(purpose, cause):
    job = Job(System.REPLICATED)
    job.collective("all_reduce", at=25, numel=768, purpose=purpose)
    step_to(job, 1, "ab")
    assert cause in job.finding().why


def test_drift_in_a_weight_that_a_plan_leaves_whole_is_blamed_on_the_plan():
    job = Job(System.DTENSOR)
    job.weight("norm.weight", (8, 32), System.PLAIN)
    step_to(job, 1, "ab", "norm.weight")
    assert job.found() == [("replica-mismatch", "error", ("norm.weight",), (0, 1), 2)]


def test_a_reduction_in_an_earlier_step_does_not_excuse_a_later_one():
    job = Job(System.REPLICATED)
    job.collective("all_reduce", at=25, numel=768, purpose=Purpose.GRADIENTS)
    step_to(job, 1, "aa")
    step_to(job, 2, "bc")
    assert "no backward" in job.finding().why


@pytest.mark.parametrize(("unreduced", "cause"), [(0, "the gradients were averaged"), (2, "no backward")])
def test_every_step_since_the_replicas_were_last_equal_is_looked_at_and_no_other(unreduced, cause):
    job = Job(System.REPLICATED)
    for step, digests in enumerate(["aa", "", "", "", "bc"]):
        if step != unreduced:
            job.collective("all_reduce", at=25, numel=768, purpose=Purpose.GRADIENTS)
        step_to(job, step + 1, digests)
    assert cause in job.finding().why
    assert [place.text for place in job.finding().places if place.label == "not averaged"] == ["in step 2"] * bool(
        unreduced
    )

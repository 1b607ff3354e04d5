"""`uninitialized`, on built traces."""

import pytest

from tests.support.builder import Job, advice, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Load, Lost, Missed, Unrestored, Unwritten


def unwritten(job, name, ranks=(0, 1), at=5, **fields):
    fact = Unwritten(job.module_id("Net"), name, "to_empty", "mul", job.stack(20), **fields)
    job.on(*ranks).fact(fact, at, None if fact.buffer else name)


def test_a_buffer_is_named_with_its_allocation_its_load_and_its_use():
    job = Job(System.FSDP2)
    unwritten(job, "rope.rates", buffer=True, saved=False, loader="load_state_dict", load_stack=job.stack(7))
    assert job.found() == [("uninitialized", "error", ("rope.rates",), (0, 1), 5)]
    finding = job.finding()
    assert finding.model == "Net" and places(finding) == {"not loaded": 7, "first used": 20}
    assert "in no state dict" in finding.why and "model.rope.rates.copy_(" in advice(finding)


def test_one_allocation_is_one_finding_with_a_reason_for_each_cause():
    job = Job(System.FSDP2)
    unwritten(job, "body.weight", loader="load_state_dict", missed=Missed.NO_KEY, stray_key="module.body.weight")
    unwritten(job, "rates", buffer=True, saved=False)
    finding = job.finding()
    assert finding.parameters == ("body.weight", "rates") and len(finding.advice) == 2
    assert "no load fills rates" in finding.why and "no key for body.weight, and left the key `module." in finding.why


def test_two_allocations_are_two_findings():
    job = Job(System.FSDP2)
    unwritten(job, "body.weight", at=5)
    unwritten(job, "head.weight", at=6)
    assert [found[-1] for found in job.found()] == [5, 6]


def test_a_tie_is_blamed_only_if_the_twin_was_written():
    job = Job(System.PLAIN)
    unwritten(job, "head.weight", twin="body.weight")
    assert "model.head.weight = model.body.weight" in advice(job.finding())
    unwritten(job, "body.weight", twin="head.weight")
    assert "tie" not in job.finding().why


def test_a_load_on_other_ranks_is_blamed_only_for_what_it_filled_there():
    job = Job(System.FSDP2)
    job.on(0).fact(Load(job.module_id("Net"), "load_state_dict"), 8)
    unwritten(job, "body.weight", ranks=(1,))
    unwritten(job, "head.weight")
    finding = job.finding()
    assert "rank 1 loaded nothing" in finding.why and "nothing put values into head.weight between" in finding.why
    assert places(finding)["loaded"] == 8


def test_no_load_is_told_of_where_none_was_recorded():
    job = Job(System.FSDP2)
    unwritten(job, "body.weight", ranks=(1,))
    assert "load" not in job.finding().why and not any("loaded" in label for label in places(job.finding()))


def test_a_weight_that_is_partly_written_is_a_warning():
    job = Job(System.PLAIN)
    unwritten(job, "body.weight", partly=True)
    assert job.finding().severity == "warning"


@pytest.mark.parametrize(
    ("integer", "at", "kinds"),
    [
        (True, 20, ["uninitialized"]),
        (True, 21, ["uninitialized", "crash"]),
        (False, 20, ["uninitialized", "crash"]),
    ],
)
def test_only_an_exception_at_the_use_of_integers_is_its_consequence(integer, at, kinds):
    job = Job(System.PLAIN)
    unwritten(job, "positions", buffer=True, integer=integer)
    job.raises("IndexError", at)
    assert [found[0] for found in job.found()] == kinds


@pytest.mark.parametrize(("pattern", "left"), [("rates", 0), ("body.weight", 1)])
def test_a_buffer_is_ignored_by_its_own_name(pattern, left):
    job = Job(System.PLAIN, ignore=(f"uninitialized:{pattern}",))
    unwritten(job, "rope.rates", buffer=True)
    assert len(job.found()) == left


def test_an_allowed_use_is_set_aside():
    job = Job(System.PLAIN)
    unwritten(job, "body.weight", allowed=True)
    assert not job.found() and len(job.verdict().ignored) == 1


@pytest.mark.parametrize(
    ("lost", "severity", "cure"),
    [
        (Lost.NOT_ASKED_FOR, "error", "makes the state first"),
        (Lost.COPY, "error", "Put the loaded dict back"),
        (Lost.SETTINGS, "warning", "Put the loaded dict back"),
    ],
)
def test_a_resume_that_loses_something_stands_at_its_load(lost, severity, cure):
    job = Job(System.FSDP2)
    job.fact(Unrestored("Adam", (job.weight_id("head.weight"),), lost, ("exp_avg",), job.stack(30)), 12)
    assert job.found() == [("uninitialized", severity, ("head.weight",), (0, 1), 12)]
    assert cure in advice(job.finding()) and places(job.finding()) == {"first used": 30}

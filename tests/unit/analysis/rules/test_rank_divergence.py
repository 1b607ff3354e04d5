"""`rank-divergence`: ranks issued different collectives, or gathered different weights."""

import pytest

from tests.support.builder import Job, advice, places
from zeroscope.trace.events import Purpose
from zeroscope.trace.run import Ending


def sides(finding):
    return [(side.ranks, side.text) for side in finding.sides]


def test_the_same_collective_may_come_from_different_lines():
    job = Job()
    job.on(0).collective("barrier", at=10)
    job.on(1).collective("barrier", at=12)
    assert job.found() == []


def test_different_collectives_are_blamed_on_the_fewer_ranks():
    job = Job(ranks=3)
    job.collective("barrier", at=5)
    job.on(0, 1).block_in("barrier", at=12)
    job.on(2).block_in("all_reduce", at=10, numel=4)
    assert job.found(Ending.DEADLOCK) == [("rank-divergence", "error", (), (0, 1, 2), 10)]
    finding = job.finding(Ending.DEADLOCK)
    assert sides(finding) == [((2,), "all_reduce of 4 float32 elements, step 0"), ((0, 1), "barrier, step 0")]
    assert places(finding) == {"last in common": 5, "led to": None}


def test_gathers_of_different_weights_of_one_size_are_found_though_nothing_fails():
    job = Job()
    job.on(0).collective("all_gather", at=10, numel=128, weights=["body.weight"], purpose=Purpose.WEIGHTS)
    job.on(1).collective("all_gather", at=12, numel=128, weights=["head.weight"], purpose=Purpose.WEIGHTS)
    assert job.found() == [("rank-divergence", "error", ("body.weight", "head.weight"), (0, 1), 10)]
    assert "tried to gather different weights" in job.finding().title


def test_a_collective_that_a_finished_rank_never_joined_explains_the_lost_connection():
    job = Job()
    job.on(0).block_in("all_gather", at=10, weights=["head.weight"], module="head")
    job.on(1).finish()
    job.on(0).raises("RuntimeError", at=10, in_collective=True)
    assert job.found() == [("rank-divergence", "error", ("head.weight",), (0, 1), 10)]
    assert sides(job.finding())[1] == ((1,), "finished the program without joining")


def test_a_rank_that_crashed_before_a_collective_did_not_diverge():
    job = Job()
    job.on(0).block_in("barrier", at=10)
    job.on(1).raises("KeyError", at=8)
    assert job.found() == [("crash", "error", (), (1,), 8)]


def test_waits_in_two_groups_count_in_a_live_job_only_once_both_ranks_have_stalled():
    job = Job()
    job.on(0).block_in("barrier", at=10)
    job.on(1).block_in("barrier", at=12, group=job.group("other"))
    assert job.found(Ending.UNKNOWN) == []
    job.on(0).stall(at=10)
    job.on(1).stall(at=12)
    assert job.found(Ending.UNKNOWN) == [("rank-divergence", "error", (), (0, 1), 10)]
    assert sides(job.finding(Ending.UNKNOWN))[1] == ((1,), "waits in another group's barrier")


def test_an_extra_collective_is_traced_back_through_its_look_alikes():
    job = Job()
    job.on(0).collective("barrier", at=10)
    for at in (20, 21, 22):
        job.collective("barrier", at=at)
    assert job.found() == [("rank-divergence", "error", (), (0, 1), 10)]
    assert "one apart" in job.finding().why


def test_of_two_groups_the_one_that_parted_first_is_reported():
    job = Job()
    job.collective("barrier", at=5)
    for at, group in [(10, job.group("other")), (20, job.group())]:
        job.on(0).collective("all_reduce", at=at, group=group, numel=1)
        job.on(1).collective("all_reduce", at=at, group=group, numel=2)
    assert job.found() == [("rank-divergence", "error", (), (0, 1), 10)]


def test_ranks_that_chose_different_children_are_told_of_the_module_that_routes():
    job = Job()
    for rank, child in enumerate(["body", "head"]):
        job.on(rank).call(child, at=8)
        job.on(rank).collective("all_gather", at=10, weights=[f"{child}.weight"], module=child)
    assert places(job.finding()) == {"paths diverged": 8}
    assert "set_z3_leaf_modules(model, [Net])" in advice(job.finding())


def test_a_receive_that_was_posted_and_never_needed_is_no_fault():
    job = Job()
    job.on(1).issue("recv", at=10, group=job.group("0 to 1"))
    assert job.found() == []


def timed_out(job, **fields):
    ticket = job.on(0).issue("barrier", at=10, group=job.group("other"), **fields)
    job.on(0).wait(ticket)
    job.pass_time(fields["timeout"])
    job.on(0).fail_wait(ticket)


@pytest.mark.parametrize(
    ("fields", "severity"),
    [
        ({"timeout": 3.0}, "note"),
        ({"timeout": 900.0, "own_timeout": True}, "note"),
        ({"timeout": 1800.0}, "error"),
        ({"timeout": 3.0, "purpose": Purpose.WEIGHTS}, "error"),
    ],
)
def test_a_wait_that_the_program_limited_and_caught_is_a_note(fields, severity):
    job = Job()
    timed_out(job, **fields)
    assert job.found() == [("rank-divergence", severity, (), (0, 1), 10)]


def test_a_caught_time_out_excuses_no_other_collective_and_explains_no_exception():
    job = Job()
    timed_out(job, timeout=3.0)
    job.on(0).raises("ValueError", at=20)
    job.on(1).finish()
    assert [(kind, severity) for kind, severity, *_ in job.found()] == [("crash", "error"), ("rank-divergence", "note")]
    job = Job()
    timed_out(job, timeout=3.0)
    job.on(0).issue("barrier", at=14)
    assert [(severity, at) for _, severity, _, _, at in job.found()] == [("error", 14), ("note", 10)]


def test_a_deadlock_that_a_time_out_broke_up_is_still_the_cause():
    job = Job()
    job.on(1).block_in("barrier", at=12)
    timed_out(job, timeout=3.0)
    job.on(0).raises("RuntimeError", at=10, in_collective=True)
    assert [finding[:2] for finding in job.found()] == [("rank-divergence", "error")]
    assert job.finding().places[-1].text == "a deadlock"

"""A deadlock is proven, and a slow rank proves nothing."""

import pytest

from tests.support.builder import Job
from zeroscope.analysis.ranks.deadlock import deadlocked, stuck_ranks
from zeroscope.analysis.ranks.final_state import final_states
from zeroscope.analysis.ranks.matching import Matching
from zeroscope.trace.run import Ending


def stuck(job):
    run = job.run(Ending.UNKNOWN)
    return stuck_ranks(run, Matching(run), final_states(run))


def test_a_wait_for_a_slow_rank_is_a_deadlock_only_once_that_rank_is_gone():
    job = Job()
    job.on(0).block_in("barrier", at=10)
    job.on(1).stall(at=8)
    assert not deadlocked(job.run(Ending.UNKNOWN))
    job.on(1).finish()
    assert deadlocked(job.run(Ending.UNKNOWN))
    assert stuck(job) == {0}


@pytest.mark.parametrize(
    ("other", "expected"),
    [({"numel": 8}, {0, 1}), ({"numel": 4}, set()), ({"numel": 4, "weights": ["head.weight"]}, set())],
    ids=["another size", "the same", "another weight of that size"],
)
def test_ranks_in_one_collective_are_stuck_only_if_the_backend_cannot_pair_them(other, expected):
    job = Job()
    job.on(0).block_in("all_gather", at=10, numel=4)
    job.on(1).block_in("all_gather", at=10, **other)
    assert stuck(job) == expected


def test_a_mismatch_proves_nothing_while_a_member_of_the_group_runs():
    job = Job(ranks=3)
    job.on(0).block_in("barrier", at=10)
    job.on(1).block_in("all_reduce", at=12)
    assert stuck(job) == set()


def test_a_chain_of_waits_is_stuck_only_when_it_closes():
    job = Job(ranks=4)
    job.on(0).block_in("barrier", at=10, group=job.group("a", (0, 1)))
    job.on(1).block_in("barrier", at=10, group=job.group("b", (1, 2)))
    assert stuck(job) == set()
    job.on(2).block_in("barrier", at=10, group=job.group("c", (0, 2)))
    assert stuck(job) == {0, 1, 2}


@pytest.mark.parametrize(("held_up", "expected"), [(True, {0, 1}), (False, set())])
def test_two_groups_in_opposite_orders_are_stuck_if_each_gpu_holds_its_second_collective_up(held_up, expected):
    job = Job()
    groups = [job.group("a"), job.group("b")]
    for rank, order in [(job.on(0), groups), (job.on(1), groups[::-1])]:
        first, second = (rank.issue("all_reduce", at=10, group=group) for group in order)
        if held_up:
            rank.wait(second)
        rank.wait(first)
    assert stuck(job) == expected


def waiting_for_each_other(**timeout):
    job = Job()
    job.on(0).block_in("barrier", at=10, group=job.group("other"), **timeout)
    job.on(1).block_in("barrier", at=12, timeout=1800.0)
    return job


@pytest.mark.parametrize(
    ("timeout", "own", "ended"),
    [(30.0, False, False), (60.0, False, True), (60.0, True, False), (3600.0, True, True), (0.0, False, True)],
)
def test_a_short_time_out_is_awaited_and_a_long_one_is_not(timeout, own, ended):
    assert deadlocked(waiting_for_each_other(timeout=timeout, own_timeout=own).run(Ending.UNKNOWN)) == ended


def test_a_time_out_that_did_not_come_is_awaited_no_longer():
    job = waiting_for_each_other(timeout=3.0)
    job.pass_time(4)
    job.stall(at=10)
    assert not deadlocked(job.run(Ending.UNKNOWN)) and job.found(Ending.UNKNOWN) == []
    job.pass_time(6)
    job.stall(at=10)
    assert deadlocked(job.run(Ending.UNKNOWN)) and job.finding(Ending.UNKNOWN).kind == "rank-divergence"


def test_a_deadlock_names_the_time_out_that_it_was_ended_before():
    texts = [
        [place.text for place in waiting_for_each_other(timeout=seconds).finding(Ending.DEADLOCK).places]
        for seconds in (90.0, 1800.0)
    ]
    assert "before rank 0's time-out of 90 s" in texts[0][-1] and texts[1] == ["a deadlock"]

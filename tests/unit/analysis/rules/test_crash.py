"""`crash`: an exception, a signal or a time-out that no other finding explains."""

import pytest

from tests.support.builder import Job, library, places
from zeroscope.trace.events import Unrepaired
from zeroscope.trace.run import Ending


def test_the_rank_that_failed_first_is_named_and_its_peers_follow_from_it():
    job = Job(ranks=3)
    job.call("body", at=7)
    job.on(1).raises("KeyError", at=(8, library("collate")), message="'tokens'")
    job.on(0, 2).raises("RuntimeError", at=10, in_collective=True)
    assert job.found() == [("crash", "error", (), (1,), 8)]
    assert job.finding().title == "rank 1 raised KeyError: 'tokens'"
    assert places(job.finding())["last event"] == 7
    assert job.finding().places[-1].text == "lost connections on ranks 0, 2"


def test_ranks_share_a_finding_only_for_one_exception_at_one_line():
    job = Job(ranks=4)
    job.on(0, 2).raises("KeyError", at=8)
    job.on(1).raises("KeyError", at=9)
    job.on(3).raises("TypeError", at=8)
    assert job.found() == [("crash", "error", (), ranks, at) for ranks, at in [((0, 2), 8), ((1,), 9), ((3,), 8)]]


@pytest.mark.parametrize(
    ("end", "title", "line"),
    [
        ({"signal": "SIGSEGV", "fault": 8}, "rank 1 died of SIGSEGV", 8),
        ({"status": 3}, "rank 1 exited with status 3", None),
        ({"signal": "SIGSTOP"}, "rank 1 was stopped by a signal", 2),
    ],
)
def test_a_rank_that_ends_with_no_exception_is_told_by_its_exit(end, title, line):
    job = Job()
    job.on(1).exit(**end)
    assert job.found() == [("crash", "error", (), (1,), line)]
    assert job.finding().title == title


def test_running_out_of_memory_lists_what_was_gathered_before_the_exception_released_it():
    job = Job()
    with job.gathered("head.weight", "body.weight", at=10, raised=True):
        job.call("body", at=11)
    job.raises("OutOfMemoryError", at=11, out_of_memory=True)
    assert job.found() == [("crash", "error", ("body.weight", "head.weight"), (0, 1), 11)]
    assert job.finding().title == "ranks 0-1 ran out of memory"


@pytest.mark.parametrize(("ending", "option"), [(Ending.TIMEOUT, "`--timeout`"), (Ending.HANG, "`--hang-after`")])
def test_a_run_that_was_ended_names_the_rank_that_kept_the_others_waiting(ending, option):
    job = Job()
    job.on(0).block_in("barrier", at=10)
    job.on(1).stall(at=8)
    assert job.found(ending) == [("crash", "error", (), (1,), 8)]
    assert option in job.finding(ending).title
    assert "no deadlock was proven" in job.finding(ending).why


@pytest.mark.parametrize(
    ("ending", "found"), [(Ending.INTERRUPTED, []), (Ending.FAILED, [("crash", "error", (), (0, 1), 8)])]
)
def test_an_interrupt_is_a_crash_only_if_the_program_raised_it_itself(ending, found):
    job = Job()
    job.raises("KeyboardInterrupt", at=8)
    assert job.found(ending) == found


def test_a_rank_whose_stream_stops_while_its_peers_lose_it_has_vanished():
    job = Job()
    job.on(0).raises("RuntimeError", at=10, in_collective=True)
    assert job.found(Ending.UNKNOWN) == [("crash", "error", (), (1,), None)]
    assert job.finding(Ending.UNKNOWN).title == "rank 1 vanished"


def test_a_use_that_could_not_be_repaired_gives_its_reason():
    job = Job(keep_going=True)
    job.fact(Unrepaired("a prefetch has the weight in flight"), at=8)
    job.raises("RepairFailed", at=8)
    assert "could not repair" in job.finding().title
    assert job.finding().why == "a prefetch has the weight in flight"


def test_several_stopped_ranks_are_told_in_the_plural():
    job = Job()
    job.exit(signal="SIGSTOP")
    assert job.finding().title == "ranks 0-1 were stopped by a signal"

"""Where each rank stands at the end of its events."""

import pytest

from tests.support.builder import Job
from zeroscope.analysis.ranks.final_state import final_states
from zeroscope.trace.events import Finished, Kind
from zeroscope.trace.run import Ending


def final(job):
    return final_states(job.run(Ending.UNKNOWN))[0]


@pytest.mark.parametrize(
    ("finished", "end", "failed", "gone"),
    [
        (True, {"status": 0}, False, True),
        (True, {"status": 3}, True, True),
        (False, {"signal": "SIGABRT"}, True, True),
        (True, {"signal": "SIGABRT"}, False, True),
        (False, {"signal": "SIGKILL", "by_launcher": True}, False, False),
        (False, {"signal": "SIGSTOP"}, False, False),
    ],
    ids=["clean", "a bad status", "an abort", "an abort after the program", "ended by the launcher", "stopped"],
)
def test_a_rank_has_failed_only_by_its_own_doing(finished, end, failed, gone):
    job = Job(ranks=1)
    if finished:
        job.fact(Finished())
    job.exit(**end)
    state = final(job)
    assert (state.finished, state.failed, state.gone) == (finished, failed, gone)


def test_a_wait_outlasts_a_stall_and_ends_with_an_exception():
    job = Job(ranks=1)
    job.block_in("barrier", at=10)
    job.stall(at=10)
    assert (final(job).wait.detail.operation, final(job).failed) == ("barrier", False)
    job.raises("RuntimeError", at=10)
    assert (final(job).wait, final(job).last.kind, final(job).failed) == (None, Kind.WAIT, True)


def test_only_the_latest_stall_counts_and_only_while_nothing_follows_it():
    job = Job(ranks=1)
    job.stall(at=8)
    job.stall(at=9)
    assert job.catalog.stack(final(job).stall.stack)[0].line == 9
    job.collective("barrier", at=10)
    assert (final(job).stall, final(job).wait) == (None, None)


def test_the_waits_just_before_the_last_are_held_up_until_it_ends():
    job = Job(ranks=1)
    job.collective("barrier", at=5)
    oldest, *later = (job.issue("all_reduce", at=at) for at in (10, 11, 12))
    for ticket in (*later[::-1], oldest):
        job.wait(ticket)
    assert (final(job).wait.subject, final(job).held_up) == (1, {(0, 2), (0, 3)})
    job.wait(oldest, ends=True)
    assert final(job).held_up == set()

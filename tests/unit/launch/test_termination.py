from pathlib import Path

import pytest

from zeroscope.launch.options import Options
from zeroscope.launch.process.messages import Ended, Exited, Job
from zeroscope.launch.supervisor.progress import Progress, status
from zeroscope.launch.supervisor.termination import Termination
from zeroscope.trace.run import About, Ending
from zeroscope.trace.streams.stream import StreamReader

START = 100.0


def ranks(*states):
    return [Progress(rank, StreamReader(Path("absent")), START, **state) for rank, state in enumerate(states)]


def ends(workers, proven=False, session=False, asleep=True, **options):
    """The ending, and after how many seconds it comes, if in ten minutes."""
    job = Job(About("run", len(workers)), Path(), "", {}, 0, session=session)
    termination = Termination(Options(**options), job, lambda: proven, lambda _: asleep, START)
    for tenth in range(6000):
        if ending := termination.ending(workers, START + tenth / 10):
            return ending, pytest.approx(tenth / 10, abs=0.11)
    return None


WAITING, BUSY = {"collective": "all_reduce"}, {}
FAILED, DONE = {"ended": Ended(1)}, {"ended": Ended(0), "exited": Exited(0, 0)}


def test_a_run_ends_when_its_ranks_do():
    assert ends(ranks(DONE, DONE)) == (Ending.FINISHED, 0)
    assert ends(ranks(DONE, FAILED)) == (Ending.FAILED, 0)


def test_exit_handlers_may_take_their_time():
    assert ends(ranks(DONE, {"ended": Ended(0)})) is None


def test_a_proven_deadlock_is_ended_soon():
    assert ends(ranks(WAITING, WAITING), proven=True) == (Ending.DEADLOCK, 1.5)


def test_a_slow_rank_is_ended_only_on_request():
    assert ends(ranks(WAITING, BUSY)) is None
    assert ends(ranks(WAITING, BUSY), hang_after=60) == (Ending.HANG, 60)
    assert ends(ranks(WAITING, BUSY), timeout=30) == (Ending.TIMEOUT, 30)


def test_the_peers_of_a_failed_rank_get_a_grace():
    assert ends(ranks(FAILED, WAITING)) == (Ending.FAILED, 0.4)
    assert ends(ranks(FAILED, WAITING), asleep=False) == (Ending.FAILED, 4)
    assert ends(ranks(FAILED, BUSY)) == (Ending.FAILED, 4)


def test_a_session_is_not_given_up_while_a_rank_may_still_reach_the_same_fault():
    assert ends(ranks(FAILED, BUSY), session=True) is None
    assert ends(ranks(FAILED, WAITING), session=True) == (Ending.FAILED, 0.4)


def test_a_stopped_rank_fails_the_run():
    assert ends(ranks(WAITING, {"stopped_since": START})) == (Ending.FAILED, 3)


def test_an_abort_while_groups_shut_down_is_no_failure():
    aborted = {"ended": Ended(0), "leaving_since": START, "exited": Exited(1, -6)}
    assert ends(ranks(DONE, aborted)) == (Ending.FINISHED, 0)


def test_the_status_names_who_waits_for_whom():
    workers = ranks(WAITING, BUSY, WAITING)
    assert status(workers, START + 1).delays == ()
    assert status(workers, START + 9).delays == ("rank 1: busy", "ranks 0, 2: waiting in all_reduce")

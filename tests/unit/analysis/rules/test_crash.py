"""`crash`: an exception, a signal or a time-out that no other finding explains."""

import pytest
from msgspec import structs

from tests.support.builder import Job, briefs, library, places
from zeroscope.analysis.analyze import analyze
from zeroscope.trace.events import OS_EXIT, Finished, Unrepaired
from zeroscope.trace.run import Ending


def test_the_rank_that_failed_first_is_named_and_its_peers_follow_from_it():
    job = Job(ranks=3)
    job.call("body", at=7)
    job.on(1).raises("KeyError", at=(8, library("collate")), message="'tokens'")
    job.on(0, 2).raises("RuntimeError", at=10, in_collective=True)
    assert job.found() == [("crash", "error", (), (1,), 8)]
    assert job.finding().title == "rank 1 raised KeyError: 'tokens'"
    assert list(places(job.finding())) == ["led to"]
    assert job.finding().places[-1].text == "lost connections on ranks 0, 2"


@pytest.mark.parametrize(
    ("inside", "message", "ranks"),
    [
        (library("_broadcast_coalesced", "torch/distributed/utils.py"), "any words", [(1,)]),
        (library("download"), "Connection reset by peer", [(1,), (0,)]),
    ],
)
def test_a_lost_peer_is_told_by_where_the_exception_came_from_and_not_by_its_words(inside, message, ranks):
    job = Job()
    job.on(1).raises("KeyError", at=8)
    job.on(0).raises("RuntimeError", at=(10, inside), message=message, operator="call")
    assert [finding.ranks for finding in job.verdict().findings] == ranks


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


@pytest.mark.parametrize(
    ("signal", "labels"),
    [("SIGSEGV", ["last event", "before that"]), ("SIGKILL", ["last event", "before that", "resident"])],
)
def test_with_no_traceback_the_last_events_are_told(signal, labels):
    job = Job()
    job.call("body", at=6)
    job.call("head", at=7)
    job.on(1).exit(signal=signal)
    assert list(places(job.finding())) == labels and places(job.finding())["last event"] == 7


def test_running_out_of_memory_lists_what_was_gathered_before_the_exception_released_it():
    job = Job()
    with job.gathered("head.weight", "body.weight", at=10, raised=True):
        job.call("body", at=11)
    job.raises("OutOfMemoryError", at=11, out_of_memory=True)
    assert job.found() == [("crash", "error", ("body.weight", "head.weight"), (0, 1), 11)]
    assert job.finding().title == "ranks 0-1 ran out of memory"
    assert list(places(job.finding())) == ["resident"]


def test_the_users_own_timeout_is_no_crash_and_the_report_says_where_each_rank_stood():
    job = Job()
    job.on(0).block_in("barrier", at=10)
    job.on(1).stall(at=8)
    verdict = job.verdict(Ending.TIMEOUT)
    assert verdict.failed and not verdict.findings
    assert verdict.unseen == (
        "The rest of the program: `--timeout` ended the run before it had finished. "
        "Rank 0 stood at train.py, line 10, waiting in the barrier. Rank 1 stood at train.py, line 8.",
    )


def test_a_run_that_was_ended_names_the_rank_that_kept_the_others_waiting():
    job, ending, option = Job(), Ending.HANG, "`--hang-after`"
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


@pytest.mark.parametrize(("signal", "quoted"), [("SIGSEGV", []), ("SIGABRT", ["last on stderr"])])
def test_a_ranks_last_output_is_never_given_as_the_reason_for_its_death(signal, quoted):
    job = Job()
    job.on(1).exit(signal=signal, last_words="an unrelated warning")
    assert job.finding().why == ""
    assert [place.label for place in job.finding().places if "unrelated" in place.text] == quoted


def lose_connection(ranks, ticket):
    ranks.fail_wait(ticket)
    ranks.raises("RuntimeError", at=10, in_collective=True)


def waiting(ranks, **fields):
    ticket = ranks.issue("barrier", at=10, **fields)
    ranks.wait(ticket)
    return ticket


def test_an_abrupt_exit_is_blamed_only_on_the_rank_that_was_still_needed():
    job = Job(ranks=3)
    job.on(1).fact(Finished(OS_EXIT), at=8)
    job.on(2).fact(Finished(OS_EXIT), at=9)
    job.on(1, 2).exit(0)
    assert job.found() == []
    lose_connection(job.on(0), waiting(job.on(0), group=job.group("pair", (0, 1))))
    assert job.found() == [("crash", "error", (), (1,), 8)]


def test_an_abrupt_exit_does_not_share_the_blame_with_an_exception():
    job = Job(ranks=3)
    job.on(0).raises("KeyError", at=7)
    job.on(1).exit(0)
    lose_connection(job.on(2), waiting(job.on(2)))
    assert job.found() == [("crash", "error", (), (0,), 7)]


def recorded(job, ending=Ending.FAILED):
    """The findings where no launcher of ours saw the ranks end."""
    run = job.run(Ending.UNKNOWN)
    run.about = structs.replace(run.about, ending=ending)
    return analyze(run).findings


def test_of_the_ranks_whose_records_have_no_end_only_the_one_that_stopped_first_has_vanished():
    job = Job(ranks=4)
    ticket = waiting(job.on(0, 2))
    lose_connection(job.on(0), ticket)
    job.on(3).call("body", at=7)
    assert [finding.title for finding in recorded(job)] == ["rank 1 vanished"]


def held_up(seconds, **fields):
    job = Job(ranks=4)
    job.on(3).block_in("barrier", at=11, group=job.group("pair", (0, 3)))
    ticket = waiting(job.on(0, 2), group=job.group("some", (0, 1, 2)), **fields)
    job.pass_time(seconds)
    job.on(0, 2, 3).stall(at=10)
    return job, ticket


def test_a_stalled_rank_is_named_with_its_line_its_time_and_all_that_wait_because_of_it():
    job, _ = held_up(600)
    job.on(1).stall(at=8)
    assert job.found(Ending.UNKNOWN) == [("crash", "warning", (), (1,), 8)]
    assert job.finding(Ending.UNKNOWN).title == "rank 1 kept ranks 0, 2-3 waiting for 10 min"


def test_a_stall_of_hours_at_changing_lines_keeps_its_start():
    job, _ = held_up(1)
    for second in range(5000):
        job.pass_time(2)
        job.on(1).stall(at=8 + second % 2)
    job.on(0).stall(at=10)
    assert job.finding(Ending.UNKNOWN).label == "rank 1 was here, with no event for 2.8 h"


def test_a_short_wait_and_a_rank_that_is_at_work_are_no_stall():
    short, _ = held_up(1)
    short.on(1).stall(at=8)
    busy, _ = held_up(600)
    busy.on(1).call("body", at=8)
    assert short.found(Ending.UNKNOWN) == busy.found(Ending.UNKNOWN) == []


def test_a_rank_that_records_no_stall_is_named_by_its_last_event():
    job, _ = held_up(60)
    finding = job.finding(Ending.UNKNOWN)
    assert (finding.ranks, finding.label) == ((1,), "rank 1 was last seen here") and "frozen" in finding.why


@pytest.mark.parametrize("end", ["time-out", "abort"])
def test_a_stalled_rank_is_the_cause_when_its_peers_give_up(end):
    job, ticket = held_up(60, timeout=60.0)
    job.on(1).stall(at=8)
    if end == "abort":
        job.on(0, 2).exit(signal="SIGABRT")
    else:
        lose_connection(job.on(0, 2), ticket)
        job.on(1).block_in("barrier", at=10, group=job.group("some", (0, 1, 2)))
    assert briefs(recorded(job)) == [("crash", "error", (), (1,), 8)]

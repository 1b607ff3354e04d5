"""What a verdict says was watched, and what was not."""

from tests.support.builder import Job
from zeroscope.analysis.analyze import analyze
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Blind, Cause, EngineName, Skipped, Update
from zeroscope.trace.run import Ending


def test_a_clean_run_counts_what_was_checked_and_has_nothing_unseen():
    job = Job()
    job.weight("norm.weight", (32,), System.PLAIN)
    job.weight("old.weight", (32,), replaced=True)
    for _ in range(3):
        job.collective("barrier", at=10)
    job.step()
    assert job.verdict().watched[-1] == "Gradients and updates were not recorded."
    job.fact(Update((0, 1)))
    assert job.verdict().watched == (
        "Net: 2 weights (3.07 kB) partitioned by ZeRO-3, 1 weight (128 B) not sharded.",
        "1 optimizer step checked; 3 collectives compared across 2 ranks.",
        "2 of 3 trainable weights got an update; what the program does with gradients was checked, but not their "
        "values.",
    )
    assert job.verdict().unseen == ()


def test_a_replicated_model_names_its_engine_and_is_checked_only_once_it_steps():
    job = Job(System.REPLICATED)
    assert job.verdict().watched[0].endswith("replicated under DDP.")
    assert not job.verdict().checked
    job.engine(EngineName.DEEPSPEED, at=3, stage=2)
    job.step()
    assert job.verdict().watched[0].endswith("replicated under ZeRO stage 2.")
    assert job.verdict().checked
    assert job.verdict().unseen[0].startswith("No weight was partitioned")


def test_missing_ranks_blind_spots_and_dropped_steps_are_each_told_once():
    job = Job(ranks=4)
    job.fact(Blind("a compiled graph"))
    job.fact(Skipped(5, 14, 900))
    run = job.run()
    del run.ranks[1:3]
    assert analyze(run).unseen == (
        "There is no record of ranks 1-2.",
        "Not seen: a compiled graph.",
        "10 steady steps were checked and then left out of this trace.",
    )


def test_a_record_that_stops_short_says_where_each_living_rank_stood():
    job = Job(ranks=4)
    job.on(0, 1).block_in("all_reduce", at=10, group=job.group("some", (0, 1, 2)))
    job.on(2).stall(at=8)
    job.on(3).finish()
    waiting, stalled = job.verdict(Ending.UNKNOWN).unseen
    assert "ranks 0-1 ends at train.py, line 10, waiting in the all_reduce" in waiting
    assert "rank 2 ends at train.py, line 8:" in stalled


def test_a_stop_for_want_of_a_gpu_is_unseen_and_no_crash():
    job = Job()
    job.raises("RuntimeError", at=12, needs_gpu="a custom kernel")
    verdict = job.verdict()
    assert (verdict.findings, verdict.failed) == ((), True)
    assert "train.py, line 12" in verdict.unseen[0]
    assert "cannot stand in for a custom kernel" in verdict.unseen[0]


def test_a_child_process_is_told_only_while_the_ranks_themselves_have_not_trained():
    job = Job(System.PLAIN, ranks=1)
    job.fact(Blind("a child process", child=True, command="worker.py"))
    assert "`zeroscope run -n 2 worker.py`" in job.verdict().unseen[0]
    job.step()
    assert not any("child" in sentence for sentence in job.verdict().unseen)


def test_a_run_counts_as_repaired_only_once_the_repair_has_gathered():
    job = Job(keep_going=True)
    job.read("head.weight", at=12, repaired=True)
    assert (job.verdict().unseen, job.finding().repaired) == ((), False)
    job.gather("head.weight", at=12, cause=Cause.REPAIR)
    assert job.verdict().unseen[0].startswith("This run was repaired")
    assert job.finding().repaired


def test_one_dropped_step_is_told_in_the_singular():
    job = Job()
    job.fact(Skipped(5, 5, 90))
    assert job.verdict().unseen == ("1 steady step was checked and then left out of this trace.",)


def test_a_run_that_is_interrupted_before_its_first_step_vouches_for_nothing():
    job = Job()
    verdict = job.verdict(Ending.INTERRUPTED)
    assert not verdict.checked and "interrupted before its first optimizer step" in verdict.unseen[0]
    job.step()
    assert job.verdict(Ending.INTERRUPTED).checked

"""Whether ranks that train have anything to do with each other."""

import pytest

from tests.support.builder import Job
from zeroscope.analysis.ranks.isolation import first_steps, may_share_training
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Blind, Phase


def after_backward(**job):
    job = Job(System.PLAIN, **job)
    job.phase(Phase.BACKWARD, at=20)
    return job


@pytest.mark.parametrize(
    ("carried", "shared"),
    [({"numel": 8}, False), ({"numel": 9}, True), ({"numel": -1}, True), ({"numel": 1, "module": "head"}, True)],
    ids=["a few numbers", "more", "an unknown size", "inside a module"],
)
def test_a_collective_shares_training_unless_it_could_be_a_logged_loss(carried, shared):
    job = after_backward()
    job.collective("all_reduce", at=21, **carried)
    assert may_share_training(job.run()) is shared


def test_a_few_numbers_may_be_all_of_a_tiny_model():
    job = after_backward(weights={"head.weight": (1, 2)})
    job.collective("all_reduce", at=21, numel=2)
    assert may_share_training(job.run())


def test_neither_a_broadcast_before_training_nor_a_group_of_one_shares_it():
    job = Job(System.PLAIN)
    job.collective("broadcast", at=5, numel=512)
    job.phase(Phase.BACKWARD, at=20)
    job.on(0).collective("all_reduce", at=21, numel=512, group=job.group("own", (0,)))
    assert not may_share_training(job.run())


def test_what_was_not_seen_may_have_shared_it_unless_it_is_a_child_process():
    job = after_backward()
    job.fact(Blind("a child process", child=True))
    assert not may_share_training(job.run())
    job.fact(Blind("a compiled graph"))
    assert may_share_training(job.run())


def test_first_steps_are_those_of_ranks_that_finished_one():
    job = Job(System.PLAIN, ranks=3)
    job.on(0, 2).step(at=30)
    job.on(0).step(at=31)
    job.on(1).phase(Phase.OPTIMIZER, at=30)
    firsts = first_steps(job.run()).firsts
    assert {rank: job.catalog.stack(event.stack)[0].line for rank, event in firsts.items()} == {0: 30, 2: 30}

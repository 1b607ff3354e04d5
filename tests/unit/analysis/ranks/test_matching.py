"""Lining up the ranks' collectives by their numbers in each group."""

import pytest

from tests.support.builder import Job
from zeroscope.analysis.ranks.matching import Matching
from zeroscope.trace.events import ANY_SOURCE, Blind, Purpose

BODY, HEAD = {"weights": ["body.weight"]}, {"weights": ["head.weight"]}
PAIRS = {
    "operations": (("barrier", {}), ("all_reduce", {}), (1, 1)),
    "sizes": (("all_reduce", {"numel": 4}), ("all_reduce", {"numel": 5}), (1, 1)),
    "sizes that may differ": (
        ("all_to_all", {"numel": -1, "nbytes": 16}),
        ("all_to_all", {"numel": -1, "nbytes": 20}),
        (None, None),
    ),
    "roots": (("broadcast", {"root": 0}), ("broadcast", {"root": 1}), (1, 1)),
    "dtypes of a reduction": (("all_reduce", {}), ("all_reduce", {"dtype": "int32"}), (1, 1)),
    "dtypes of a gather": (("all_gather", {}), ("all_gather", {"dtype": "int32"}), (None, None)),
    "a send and its receive": (("send", {}), ("recv", {}), (None, None)),
    "weights": (("all_gather", BODY), ("all_gather", HEAD), (None, 1)),
    "weights at their creation": (
        ("broadcast", {**BODY, "purpose": Purpose.CREATION}),
        ("broadcast", {**HEAD, "purpose": Purpose.CREATION}),
        (None, None),
    ),
}


@pytest.mark.parametrize(("ours", "theirs", "differences"), PAIRS.values(), ids=PAIRS)
def test_what_must_be_equal_for_the_backend_and_what_for_a_right_result(ours, theirs, differences):
    job = Job()
    job.collective("barrier", at=5)
    for rank, (operation, fields) in enumerate([ours, theirs]):
        job.on(rank).collective(operation, at=10, **fields)
    matching, world = Matching(job.run()), job.group()
    assert (matching.first_difference(world, outline_only=True), matching.first_difference(world)) == differences


def test_the_first_difference_is_the_lowest_over_all_ranks():
    job = Job(ranks=3)
    for rank, sizes in enumerate([(1, 1, 1, 1), (1, 1, 2), (1, 2, 2)]):
        for size in sizes:
            job.on(rank).issue("all_reduce", at=10, numel=size)
    assert Matching(job.run()).first_difference(job.group()) == 1


def test_a_rank_that_is_behind_does_not_differ():
    job = Job(ranks=3)
    job.on(0, 1).issue("barrier", at=10)
    job.on(0).issue("all_reduce", at=11)
    matching, world = Matching(job.run()), job.group()
    assert [matching.last(world, rank) for rank in range(3)] == [1, 0, -1]
    assert matching.first_difference(world) is None


def test_sends_are_not_matched_once_a_rank_receives_from_any_other():
    job = Job()
    job.collective("barrier", at=5)
    job.on(0).collective("send", at=10, group=job.group("0 to 1"))
    assert list(Matching(job.run()).groups) == [0, 1]
    job.on(1).fact(Blind(ANY_SOURCE), at=12)
    assert list(Matching(job.run()).groups) == [0]

"""What may be concluded from a record that is not whole."""

import pytest

from tests.support.builder import Job
from zeroscope.analysis.ranks.deadlock import deadlocked
from zeroscope.trace.events import Blind, Gap
from zeroscope.trace.run import Ending


@pytest.mark.parametrize("gap", [Gap.FAULT, Gap.FULL])
def test_a_rank_with_a_gap_is_not_compared(gap):
    job = Job()
    job.on(0).fact(Blind("cause", gap=gap))
    job.on(0).block_in("broadcast", 10)
    job.on(1).block_in("barrier", 11)
    assert not deadlocked(job.run(Ending.UNKNOWN)) and job.found(Ending.UNKNOWN) == []


def test_what_differed_before_the_gap_stands():
    job = Job()
    job.on(0).collective("broadcast", 10)
    job.on(1).collective("barrier", 11)
    job.fact(Blind("cause", gap=Gap.FULL))
    assert job.finding().kind == "rank-divergence"


@pytest.mark.parametrize(("gap", "lines"), [(Gap.FAULT, [10, 12]), (Gap.FULL, [10, 11, 12])])
def test_after_a_fault_only_a_placeholder_is_believed(gap, lines):
    job = Job()
    job.gather("head.weight", 9)
    job.read("head.weight", 10)
    job.fact(Blind("cause", gap=gap))
    job.read("head.weight", 11)
    job.read("body.weight", 12)
    assert sorted(line for *_, line in job.found()) == lines

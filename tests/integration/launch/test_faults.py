"""A few rounds of the fault-injection benchmark."""

import pytest

from benchmarks.faults import play


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_leaves_a_report_that_names_its_rank_and_no_process(seed):
    outcome = play(seed)
    assert not outcome.problem, f"{outcome.story}: {outcome.problem}"

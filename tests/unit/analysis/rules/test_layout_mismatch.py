"""`layout-mismatch`: a sharded layout met an operand that does not fit it."""

import pytest

from tests.support.builder import Job, advice, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Access, Plan

COLUMNS, ROWS, WHOLE = "tp: Shard(0)", "tp: Shard(1)", ""
CRASH = [("crash", "error", (), (0, 1), 21)]


def failing_pair(body, head, width, **raised):
    """`body` hands `head` an input of this width, and `head` raises. The full width is 32."""
    job = Job(System.DTENSOR, weights={})
    for name, shape, placement in [("body.weight", (32, 16), body), ("head.weight", (8, 32), head)]:
        job.weight(name, shape, System.DTENSOR if placement else System.PLAIN, placement=placement)
    job.fact(Plan(job.module_id("Net"), matched=("head",)), at=2)
    job.enter("Net", at=30)
    job.call("body", at=(30, 20), gives=(4, width))
    job.enter("head", at=(30, 21), takes=(4, width))
    job.raises("RuntimeError", at=(30, 21), module="head", **raised)
    return job


def test_a_row_wise_layer_that_is_given_the_full_width_names_the_layer_to_shard():
    job = failing_pair(WHOLE, ROWS, 32)
    assert job.found() == [("layout-mismatch", "error", ("head.weight", "body.weight"), (0, 1), 21)]
    assert job.finding().title == "head.weight takes width 16 on each rank, and was given 32"
    assert '"body": ColwiseParallel()' in advice(job.finding())
    assert places(job.finding()) == {"fed by": None, "plan": 2, "led to": 21}


def test_a_whole_layer_that_is_given_a_slice_is_told_to_be_cut_by_rows():
    job = failing_pair(COLUMNS, WHOLE, 16)
    assert job.found() == [("layout-mismatch", "error", ("body.weight", "head.weight"), (0, 1), 21)]
    assert "Shard `head` by rows" in advice(job.finding())


@pytest.mark.parametrize(
    ("body", "head", "width"),
    [(COLUMNS, ROWS, 16), (WHOLE, ROWS, 24), (WHOLE, WHOLE, 16)],
    ids=["the widths fit", "no slice has that width", "nothing is cut"],
)
def test_an_exception_that_the_cut_does_not_explain_is_a_crash(body, head, width):
    assert failing_pair(body, head, width).found() == CRASH


def test_running_out_of_memory_is_not_blamed_on_the_layout():
    assert failing_pair(WHOLE, ROWS, 32, out_of_memory=True).found() == CRASH


@pytest.mark.parametrize(
    ("system", "words"), [(System.DTENSOR, "combined with a plain tensor"), (System.PLAIN, "combined with a DTensor")]
)
def test_an_operator_cannot_mix_dtensors_and_plain_tensors(system, words):
    job = Job(System.DTENSOR)
    job.weight("norm.weight", (32,), system)
    job.use(Access.MIX, "norm.weight", at=12)
    assert job.found() == [("layout-mismatch", "error", ("norm.weight",), (0, 1), 12)]
    assert words in job.finding().title


def test_a_plans_entry_is_idle_only_if_it_matches_nowhere():
    job = Job(System.DTENSOR)
    job.fact(Plan(job.module_id("Net"), ("head",), ("gate",)), at=7)
    assert job.found() == [("layout-mismatch", "warning", (), (0, 1), 7)]
    assert "`gate` matched no module" in job.finding().title
    assert "body, head" in advice(job.finding())
    job.fact(Plan(job.module_id("body"), ("gate",)), at=8)
    assert job.found() == []

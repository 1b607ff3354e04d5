"""The outcome of `--verify`, from notes that are written by hand."""

import pytest
from msgspec import structs

from tests.support.builder import Job
from zeroscope.analysis.analyze import analyze
from zeroscope.analysis.twin.outcome import Judge, Side
from zeroscope.analysis.twin.printed import differing_lines
from zeroscope.trace.twin_notes import ROUNDED, Found, Notes, Printed, Where
from zeroscope.trace.verification import Difference, Quantity

GRADIENT = Found(Difference(Quantity.GRADIENT, 0, 0, "2", "1", name="head.weight"), 5, "key", (0,), (2.0,), (1.0,))


def lines(*texts):
    return [Printed(text, Where(0, 0, at)) for at, text in enumerate(texts)]


def side(job=None, **notes):
    return Side((job or Job()).run(), [[], []], [Notes(compared={Quantity.OUTPUT: 1}, **notes), Notes()])


def judge(job=None, **notes):
    sharded = side(job)
    return Judge(sharded, analyze(sharded.run), side(**notes))


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("loss 4.1537", "loss 4.1536", []),
        ("loss 4.153696", "loss 4.153592", [False]),
        ("norm 0.0", "norm 1.18", [False]),
        ("norm 0.0", "norm 0.05", [False]),
        ("loss nan", "loss 1.5", [False]),
        ("12:00:01 saved to /x/tmpab12cd34", "12:00:09 saved to /x/tmpzz12cd99", []),
        ("8 weights", "16 weights", [True]),
        ("tensor([])", "tensor([1., 2.])", [True]),
    ],
)
def test_printed_numbers_are_compared_up_to_rounding(ours, theirs, expected):
    assert [one.needs_finding for one in differing_lines(0, lines(ours), lines(theirs), 1e-6)] == expected


def test_a_number_that_changes_between_two_twins_is_left_out():
    ours, theirs = lines("took 1.5 s, norm 2.0"), lines("took 0.7 s, norm 2.0")
    assert not list(differing_lines(0, ours, theirs, 0, lines("took 0.8 s, norm 2.0")))
    assert list(differing_lines(0, lines("took 1.5 s, norm 0.0"), theirs, 0, lines("took 0.8 s, norm 2.0")))


def test_an_unexplained_difference_must_stand_in_a_second_twin():
    first = judge(found=[GRADIENT])
    assert first.next_twin() == ROUNDED
    assert first.with_again(side(again=(1.001,))).conclude().outcome == "different"
    assert first.with_again(side(again=(1.5,))).conclude().outcome == "inconclusive"


def test_a_doubt_yields_only_to_a_finding():
    assert judge(found=[GRADIENT], doubts=["it slices"]).conclude().summary.endswith("it slices.")
    job = Job()
    job.on(0).save("head.weight", at=40)
    explained = judge(job, found=[GRADIENT], doubts=["it slices"])
    assert (explained.next_twin(), explained.conclude().outcome) == (None, "different")


def test_what_was_not_compared_is_not_equal():
    assert judge().conclude().outcome == "equal"
    assert judge(gaps=["step 9"]).conclude().outcome == "inconclusive"


def test_a_mismatch_can_be_ignored():
    run = Job().run()
    told = judge(found=[GRADIENT]).with_again(side(again=(1.0,))).conclude()
    run.about = structs.replace(run.about, verification=told)
    assert [finding.kind for finding in analyze(run).findings] == ["unsharded-mismatch"]
    run.about = structs.replace(run.about, ignore=("unsharded-mismatch:head.*",))
    assert (analyze(run).findings, len(analyze(run).ignored)) == ((), 1)

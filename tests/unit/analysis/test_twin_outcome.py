"""The outcome of `--verify`, from notes that are written by hand."""

from dataclasses import replace

import pytest
from msgspec import structs

from tests.support.builder import Job
from zeroscope.analysis.analyze import analyze
from zeroscope.analysis.twin.outcome import Judge
from zeroscope.analysis.twin.printed import differing_lines
from zeroscope.analysis.twin.results import RunResult, TwinResult
from zeroscope.trace.events import Blind
from zeroscope.trace.run import Ending
from zeroscope.trace.twin_notes import (
    HANDLES_SHARDS,
    DifferingFile,
    Extracted,
    Mismatch,
    Notes,
    Printed,
    Role,
    Strength,
    Where,
)
from zeroscope.trace.verification import Difference, Quantity

DOUBLED = Difference(Quantity.GRADIENT, 0, 0, "2", "1", name="head.weight")
GRADIENT = Mismatch(DOUBLED, 5, "key", indices=(0,), sharded=(2.0,), unsharded=(1.0,))
NOTHING = [[], []]


def lines(*texts):
    return [Printed(text, Where(0, 0, at + 1)) for at, text in enumerate(texts)]


def twin(job=None, **notes):
    return TwinResult((job or Job()).run(), NOTHING, NOTHING, [Notes(compared={Quantity.OUTPUT: 1}, **notes), Notes()])


def judge(job=None, **notes):
    sharded = RunResult((job or Job()).run(), NOTHING, NOTHING)
    return Judge(sharded, analyze(sharded.run), twin(**notes))


def printing(sharded, unsharded, from_tensors=None):
    """Rank 0 prints one line. `from_tensors` are the numbers that it took out of a tensor in each run."""
    plain = judge()
    results = [
        replace(result, printed=[lines(text), []], extracted=[[Extracted("key", total, 0)], []])
        for result, text, total in zip(
            (plain.original, plain.twin), (sharded, unsharded), from_tensors or "11", strict=True
        )
    ]
    return replace(plain, original=results[0], twin=results[1])


def confirmed(judge, **notes):
    return replace(judge, second_twin=replace(judge.twin, notes=twin(**notes).notes)).conclude()


@pytest.mark.parametrize(
    ("sharded", "unsharded", "expected"),
    [
        ("loss 4.1537", "loss 4.1536", []),
        ("loss 4.153696", "loss 4.153592", [Strength.ORDINARY]),
        ("norm 0.0", "norm 1.18", [Strength.ORDINARY]),
        ("norm 0.0", "norm 0.05", [Strength.ORDINARY]),
        ("loss nan", "loss 1.5", [Strength.ORDINARY]),
        ("12:00:01 saved to /x/tmpab12cd34", "12:00:09 saved to /x/tmpzz12cd99", []),
        ("8 weights", "16 weights", [Strength.NEEDS_FINDING]),
        ("tensor([])", "tensor([1., 2.])", [Strength.NEEDS_FINDING]),
    ],
)
def test_printed_numbers_are_compared_up_to_rounding(sharded, unsharded, expected):
    assert [line.strength for line in differing_lines(0, lines(sharded), lines(unsharded), 1e-6)] == expected


def test_a_number_that_changes_between_two_twins_is_left_out():
    sharded, unsharded = lines("took 1.5 s, norm 2.0"), lines("took 0.7 s, norm 2.0")
    assert not list(differing_lines(0, sharded, unsharded, 0, lines("took 0.8 s, norm 2.0")))
    assert list(differing_lines(0, lines("took 1.5 s, norm 0.0"), unsharded, 0, lines("took 0.8 s, norm 2.0")))


@pytest.mark.parametrize(("sharded", "unsharded"), [("ZeRO-3", "no ZeRO"), ("state: 33.6 MB", "state: 67.2 MB")])
def test_printed_text_stands_beside_the_verdict(sharded, unsharded):
    first = printing(sharded, unsharded)
    told = first.conclude()
    assert (first.second_twin_needed(), told.outcome, told.printed.sharded) == (None, "equal", f"`{sharded}`")
    assert (
        f"prints `{sharded}`; unsharded it prints `{unsharded}`" in told.summary and "printed line" not in told.summary
    )


def test_a_printed_number_from_a_tensor_is_a_difference():
    first = printing("norm 1.5", "norm 2.5", from_tensors=("1.5", "2.5"))
    assert (first.second_twin_needed(), confirmed(first).outcome) == (Role.REPEATED, "different")


def test_against_another_program_no_printed_difference_is_equal():
    assert confirmed(replace(printing("mean 1.5", "mean 2.5"), is_same_program=False)).outcome == "different"
    assert replace(printing("8 rows", "9 rows"), is_same_program=False).conclude().outcome == "inconclusive"


def test_an_unexplained_difference_must_stand_in_a_second_twin():
    first = judge(mismatches=[GRADIENT])
    assert first.second_twin_needed() == Role.PERTURBED
    assert confirmed(first, repeated_values=(1.001,)).outcome == "different"
    assert confirmed(first, repeated_values=(1.5,)).outcome == "inconclusive"
    assert judge(mismatches=[structs.replace(GRADIENT, is_scaled=True)]).second_twin_needed() == Role.REPEATED


def test_a_limit_of_the_twin_yields_only_to_a_finding_or_to_lost_values():
    assert judge(mismatches=[GRADIENT], limits=["it slices"]).conclude().summary.endswith("it slices.")
    job = Job()
    job.on(0).save("head.weight", at=40)
    explained = judge(job, mismatches=[GRADIENT], limits=["it slices"])
    assert (explained.second_twin_needed(), explained.conclude().outcome) == (None, "different")
    lost = structs.replace(GRADIENT, strength=Strength.LOST_VALUES, indices=())
    assert confirmed(judge(mismatches=[lost], limits=["it slices"]), mismatches=[lost]).outcome == "different"


def test_what_was_not_compared_is_not_equal():
    assert judge().conclude().outcome == "equal"
    assert judge(gaps=["step 9"]).conclude().outcome == "inconclusive"


@pytest.mark.parametrize("mismatches", [[], [GRADIENT]], ids=["equal values", "different values"])
def test_a_patch_that_missed_in_either_run_makes_the_comparison_inconclusive(mismatches):
    (job := Job()).fact(Blind("calls of `step`, as kit 2 has no `kit.step`", missed_patch=True))
    in_twin = replace(judge(), twin=twin(job, mismatches=mismatches))
    for verification in (in_twin.conclude(), judge(job, mismatches=mismatches).conclude()):
        assert verification.outcome == "inconclusive" and "`kit.step`" in verification.summary


@pytest.mark.parametrize(
    ("limits", "size", "outcome"),
    [([], 500, "equal"), ([HANDLES_SHARDS], 995, "equal"), ([HANDLES_SHARDS], 500, "inconclusive")],
)
def test_a_file_in_another_format_is_named(limits, size, outcome):
    first = judge(limits=limits)
    told = replace(first, twin=replace(first.twin, files=[DifferingFile("out.h5", size, 1000)])).conclude()
    assert told.outcome == outcome and "out.h5" in told.summary


def failing(type_name, line):
    job = Job()
    job.on(0).raises(type_name, at=line)
    run = job.run()
    run.about = structs.replace(run.about, ending=Ending.FAILED)
    return run


def test_a_crash_happens_unsharded_too_only_if_it_is_the_same_crash():
    def summary(twin_run):
        sharded = RunResult(failing("KeyError", 40), NOTHING, NOTHING)
        return Judge(sharded, analyze(sharded.run), replace(twin(), run=twin_run)).conclude().summary

    assert summary(failing("KeyError", 40)).startswith("Unsharded too, the program raises KeyError")
    assert summary(failing("KeyError", 40)).endswith("still has DeepSpeed's engine, which can be the cause.")
    assert summary(failing("ValueError", 50)).startswith("The two runs fail in different ways")
    assert summary(Job().run()) == "The program raises KeyError; unsharded it finishes."


def test_a_collective_that_the_cpu_backend_refuses_is_no_difference():
    job = Job()
    job.raises("RuntimeError", at=40, message="Cannot use ReduceOp.PREMUL_SUM with Gloo", in_collective=True)
    run = job.run()
    run.about = structs.replace(run.about, ending=Ending.FAILED)
    told = Judge(RunResult(run, NOTHING, NOTHING), analyze(run), twin()).conclude()
    assert told.outcome == "inconclusive" and "PREMUL_SUM" in told.summary and "CPU ranks use gloo" in told.summary


def test_a_mismatch_can_be_ignored():
    run = Job().run()
    run.about = structs.replace(run.about, verification=confirmed(judge(mismatches=[GRADIENT]), repeated_values=(1.0,)))
    assert [finding.kind for finding in analyze(run).findings] == ["unsharded-mismatch"]
    run.about = structs.replace(run.about, ignore=("unsharded-mismatch:head.*",))
    assert (analyze(run).findings, len(analyze(run).ignored)) == ((), 1)

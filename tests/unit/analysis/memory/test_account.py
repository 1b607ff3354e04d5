"""From a dry run's samples to its answer and its advice."""

import json

import pytest

from tests.support.builder import Job
from zeroscope.api.trace import Trace
from zeroscope.trace.events import EngineName, Footprint, Halt, Halted, Peak, Phase, Rows, Sample
from zeroscope.trace.limits import TraceError
from zeroscope.trace.memory import Dry, Parts, Reserved

GB = 10**9
MAY_FIT = ", which may be enough: run `--dry` again to measure it."
FORWARD = Sample(500, Phase.FORWARD, Parts(2 * GB, optimizer=12 * GB, activations=30 * GB), Parts(), 30 * GB)
BACKWARD = Sample(600, Phase.BACKWARD, Parts(2 * GB, optimizer=12 * GB, activations=20 * GB), Parts(), 20 * GB)
STEP = Sample(700, Phase.OPTIMIZER, Parts(2 * GB, optimizer=12 * GB, buffers=6 * GB), Parts(optimizer=GB))


def dry(gpu=0, steps=2, samples=(FORWARD, BACKWARD, STEP), reserved=None, batches=()):
    job = Job(engine=False, dry=Dry(gpu * GB))
    job.engine(EngineName.DEEPSPEED, 2, stage=3)
    for step in range(steps):
        job.phase(Phase.FORWARD)
        if batches:
            job.enter("head", 10, batches[step])
            job.phase(Phase.BACKWARD)
        job.collective("all_gather", 10, nbytes=GB)
        job.step()
    job.fact(Footprint(1, samples, layers=30, reserved=reserved))
    if 0 < gpu < 44:
        job.fact(Peak(1, FORWARD, job.module_id("head"), GB, fails=True), 11)
    job.fact(Peak(1, FORWARD, job.module_id("head"), GB), 12)
    return job


def test_a_job_that_fits_says_so_first_and_its_parts_add_up():
    trace = Trace(dry(56).run())
    assert str(trace).startswith("memory: fits, with 12 GB to spare") and not trace.verdict.failed
    memory = json.loads(trace.report("json"))["memory"]
    assert memory["peak_bytes"] == sum(memory["parts"].values()) == 44 * GB and memory["host_peak_bytes"] == GB
    assert (memory["module"], memory["site"]["line"]) == ("head", 12)
    assert "each of steps 0-1: all_gather 1 GB in 1 call" in str(trace) and "CUDA context" in str(trace)
    stacked = [series.y[0] for series in trace.charts.memory().data if series.stackgroup]
    assert sum(stacked) == 44 * GB


@pytest.mark.parametrize(("gpu", "headline"), [(0, "not measured"), (56, "not measured"), (24, "does not fit")])
def test_a_job_that_died_in_setup_gets_a_table_only_if_it_is_too_large_already(gpu, headline):
    job = dry(gpu, steps=0)
    job.raises("KeyError", at=5)
    trace = Trace(job.run())
    assert str(trace).startswith(f"memory: {headline}")
    assert ["rank's peak" in trace.report(format) for format in ("text", "markdown")] == [gpu == 24] * 2


def test_a_saving_gets_no_credit_for_a_peak_that_moves_elsewhere():
    finding = dry(24).finding()
    assert (finding.kind, finding.severity, finding.site.line) == ("out-of-memory", "error", 11)
    assert finding.advice[0].text.startswith("Checkpoint each layer")
    assert finding.advice[0].text.endswith("Estimate: saves 24 GB, for a peak of 20 GB" + MAY_FIT)


def test_changes_are_added_until_the_job_fits():
    first, second, *_ = (advice.text for advice in dry(10).finding().advice)
    assert first.startswith("Checkpoint") and "enough" not in first
    assert second.startswith("Then keep the optimizer on the host") and second.endswith(MAY_FIT)


@pytest.mark.parametrize(
    ("halted", "doubt"),
    [(Halted(Halt.ASKED, 1), "the second step"), (Halted(Halt.REPEATS, 3, GB), "fills the GPU in about 13 more steps")],
)
def test_fits_is_not_said_of_a_job_that_may_still_grow(halted, doubt):
    job = dry(56, halted.count)
    job.fact(halted, 10)
    memory = job.verdict().memory
    assert memory.fits is None and doubt in memory.headline


@pytest.mark.parametrize(
    ("gpu", "reserved", "fits", "start"),
    [
        (60, Reserved(50 * GB, 2 * GB), True, "fits, with 8 GB to spare"),
        (54, Reserved(50 * GB, 2 * GB), None, "tight, with 2 GB to spare"),
        (54, Reserved(52 * GB, 2 * GB, 46 * GB), None, "tight, with 6 GB to spare once torch empties its cache"),
        (80, Reserved(78 * GB, 2 * GB, 46 * GB), True, "fits, with 32 GB to spare once"),
        (45, Reserved(50 * GB, 2 * GB), False, "does not fit, by 1 GB or more"),
    ],
)
def test_the_verdict_counts_all_that_the_card_holds(gpu, reserved, fits, start):
    memory = dry(gpu, reserved=reserved).verdict().memory
    assert (memory.fits, memory.reserved_bytes) == (fits, reserved.by_allocator) and memory.headline.startswith(start)
    assert memory.headline.startswith(memory.outcome) and "44 GB allocated" in memory.headline


def test_a_program_of_one_step_gets_no_verdict():
    assert dry(56, steps=1).verdict().memory.headline.startswith("no verdict, as the second step")


@pytest.mark.parametrize(
    ("lengths", "rows", "doubt"),
    [
        ((60, 60, 60), None, ""),
        ((60, 70, 50), None, "the batches vary"),
        ((60, 70, 50), Rows(True, True, 4096), ""),
        ((70, 70, 70), Rows(False, True), "the batches vary"),
        ((70, 70, 70), Rows(False, False, 4096), "rows of 4,096 tokens"),
        ((70, 70, 70), Rows(False, False, 70), ""),
    ],
)
def test_a_run_that_was_cut_short_needs_to_have_seen_its_largest_batch(lengths, rows, doubt):
    job = dry(56, 3, batches=[(4, length) for length in lengths])
    for fact in filter(None, (rows, Halted(Halt.REPEATS, 3))):
        job.fact(fact, 10)
    memory = job.verdict().memory
    assert (memory.fits, memory.batch) == (None if doubt else True, (4, max(lengths)))
    assert doubt in memory.headline and f"batches of [4, {max(lengths)}]" in memory.headline


def test_an_impossible_sample_is_refused():
    with pytest.raises(TraceError, match="sample of memory"):
        dry(samples=(Sample(0, Phase.FORWARD, Parts(-1), Parts()),)).run()


def test_a_real_run_has_no_memory_chart():
    with pytest.raises(ValueError, match="only a dry run"):
        Trace(Job().run()).charts.memory()

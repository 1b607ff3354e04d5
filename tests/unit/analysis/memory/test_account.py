"""From a dry run's samples to its answer and its advice."""

import json

import pytest

from tests.support.builder import Job
from zeroscope.api.trace import Trace
from zeroscope.trace.events import EngineName, Footprint, Halt, Halted, Peak, Phase, Sample
from zeroscope.trace.limits import TraceError
from zeroscope.trace.memory import Dry, Parts

GB = 10**9
FORWARD = Sample(500, Phase.FORWARD, Parts(2 * GB, optimizer=12 * GB, activations=30 * GB), Parts(), 30 * GB)
BACKWARD = Sample(600, Phase.BACKWARD, Parts(2 * GB, optimizer=12 * GB, activations=20 * GB), Parts(), 20 * GB)
STEP = Sample(700, Phase.OPTIMIZER, Parts(2 * GB, optimizer=12 * GB, buffers=6 * GB), Parts(optimizer=GB))


def dry(gpu=0, steps=2, samples=(FORWARD, BACKWARD, STEP)):
    job = Job(engine=False, dry=Dry(gpu * GB))
    job.engine(EngineName.DEEPSPEED, 2, stage=3)
    for _ in range(steps):
        job.phase(Phase.FORWARD)
        job.collective("all_gather", 10, nbytes=GB)
        job.step()
    job.fact(Footprint(1, samples, layers=30))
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
    assert finding.advice[0].text.endswith("Estimate: saves 24 GB, for a peak of 20 GB, which fits.")


def test_changes_are_added_until_the_job_fits():
    first, second, *_ = (advice.text for advice in dry(10).finding().advice)
    assert first.startswith("Checkpoint") and "fits" not in first
    assert second.startswith("Then keep the optimizer on the host") and second.endswith("which fits.")


@pytest.mark.parametrize(
    ("halted", "doubt"),
    [(Halted(Halt.ASKED, 1), "the second step"), (Halted(Halt.REPEATS, 3, GB), "fills the GPU in about 13 more steps")],
)
def test_fits_is_not_said_of_a_job_that_may_still_grow(halted, doubt):
    job = dry(56, halted.count)
    job.fact(halted, 10)
    memory = job.verdict().memory
    assert memory.fits is None and doubt in memory.headline


def test_an_impossible_sample_is_refused():
    with pytest.raises(TraceError, match="sample of memory"):
        dry(samples=(Sample(0, Phase.FORWARD, Parts(-1), Parts()),)).run()


def test_a_real_run_has_no_memory_chart():
    with pytest.raises(ValueError, match="only a dry run"):
        Trace(Job().run()).charts.memory()

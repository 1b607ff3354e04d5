"""When updates that round away are a warning, a note or nothing."""

import pytest

from tests.support.builder import Job, advice
from zeroscope.analysis.reduce.steps import compact
from zeroscope.report.charts import Charts
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Movement, StepSize, Update


def stepped(changed, stuck=(0,), rates=(1e-5, 1e-5), system=System.FSDP2, dtype="bfloat16", plain=True):
    """Each step changes so many of 100 values."""
    job = Job(system)
    for step, rate in enumerate(rates):
        job.fact(Update((0, 1)))
        job.fact(StepSize(0, step, (rate,), 1e-6, 100, changed))
        job.fact(Movement(0, "AdamW", dtype, tuple({0, 1} - set(stuck)), (), stuck, plain), at=20)
        job.step()
    return job


@pytest.mark.parametrize(
    ("job", "severities"),
    [
        (stepped(49), ["warning"]),
        (stepped(50), ["note"]),
        (stepped(9, stuck=()), ["warning"]),
        (stepped(10, stuck=()), []),
        (stepped(1, rates=(1e-7, 2e-7)), ["note"]),
        (stepped(1, rates=(1e-7, 2e-7, 1.9e-7)), ["warning"]),
        (stepped(1, plain=False), []),
        (stepped(1, dtype="float32"), []),
    ],
)
def test_the_severity_goes_by_the_share_of_values_that_change(job, severities):
    assert [finding.severity for finding in job.verdict().findings] == severities


def test_a_weight_that_moved_on_one_rank_or_in_one_step_has_moved():
    job = stepped(60)
    assert job.verdict().watched[-1].startswith("1 of 2 trainable weights got an update (1 did not move in any step")
    job.on(1).fact(Movement(0, "AdamW", "bfloat16", (0,), plain=True), at=20)
    assert job.found() == []
    assert job.verdict().watched[-1].startswith("2 of 2 trainable weights got an update;")


@pytest.mark.parametrize(
    ("system", "code"),
    [
        (System.FSDP2, "MixedPrecisionPolicy(param_dtype=torch.bfloat16)"),
        (System.FSDP1, "MixedPrecision(param_dtype=torch.bfloat16)"),
        (System.REPLICATED, "torch.autocast"),
        (System.ZERO3, '"bf16": {"enabled": true}'),
    ],
)
def test_the_advice_fits_the_system(system, code):
    assert code in advice(stepped(1, system=system).verdict().findings[0])


def test_the_chart_of_a_shortened_run_has_every_recorded_step():
    rates = [1e-3 / (step + 1) for step in range(60)]
    job = stepped(90, stuck=(), rates=rates)
    short, _ = compact(job.run(), job.verdict(), long=100)
    assert len(short.ranks[0].rows) < len(job.run().ranks[0].rows) / 2
    rate, size = Charts(short).updates().data
    assert (list(rate.x), list(rate.y), set(size.y)) == (list(range(60)), rates, {1e-6})

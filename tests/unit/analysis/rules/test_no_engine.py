"""`no-engine`: a partitioned model was called with no engine's hooks on it."""

import pytest

from tests.support.builder import Job, advice
from zeroscope.trace.events import EngineName


def test_a_second_model_with_no_engine_is_one_finding_for_all_its_lines():
    job = Job()
    job.weight("encoder.weight", (8, 8), model="Teacher")
    job.weight("decoder.weight", (8, 8), model="Teacher")
    job.read("encoder.weight", at=20, module="encoder")
    job.size("decoder.weight", at=21, module="decoder")
    assert job.found() == [("no-engine", "error", ("encoder.weight", "decoder.weight"), (0, 1), 20)]
    assert job.finding().model == "Teacher"
    assert "an engine of its own" in advice(job.finding())


@pytest.mark.parametrize(("stage", "cause"), [(3, "called before `deepspeed.initialize`"), (2, "ZeRO stage 2")])
def test_an_engine_that_comes_late_is_named_as_the_cause(stage, cause):
    job = Job(engine=False)
    job.read("head.weight", at=20, module="head")
    job.engine(EngineName.DEEPSPEED, at=30, stage=stage)
    assert job.found() == [("no-engine", "error", ("head.weight",), (0, 1), 20)]
    assert cause in job.finding().why


@pytest.mark.parametrize(("engine", "module"), [(False, None), (True, "head")], ids=["no call", "an engine"])
def test_it_takes_both_a_call_and_no_engine(engine, module):
    job = Job(engine=engine)
    job.read("head.weight", at=20, module=module)
    assert job.found() == [("unguarded-read", "error", ("head.weight",), (0, 1), 20)]


def test_a_model_that_is_gathered_for_its_call_needs_no_engine():
    job = Job(engine=False)
    with job.gathered("head.weight", at=19):
        job.read("head.weight", at=20, module="head")
    assert job.found() == []

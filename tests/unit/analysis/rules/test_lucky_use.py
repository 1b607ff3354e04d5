"""`lucky-use`: an unguarded use that works only because the weight happened to be resident."""

import pytest

from tests.support.builder import Job, library
from zeroscope.trace.events import Cause, EngineName, Guard

LUCKY = [("lucky-use", "warning", ("head.weight",), (0, 1), 12)]


@pytest.mark.parametrize(
    ("cause", "setting"),
    [(Cause.PREFETCH, "stage3_prefetch_bucket_size"), (Cause.FORWARD, "stage3_max_reuse_distance")],
)
def test_a_read_of_a_resident_weight_names_the_setting_that_kept_it(cause, setting):
    job = Job(engine=False)
    job.engine(EngineName.DEEPSPEED, at=2, stage=3, config={"zero_optimization": {setting: 5e7}})
    job.gather("head.weight", at=10, cause=cause)
    job.read("head.weight", at=12)
    assert job.found() == LUCKY
    assert f"`{setting}` (50,000,000)" in job.finding().why


def test_a_persistent_weight_is_lucky_to_be_small():
    job = Job()
    job.weight("head.bias", (8,), persistent=True)
    job.gather("head.bias", at=10, cause=Cause.STEP)
    job.read("head.bias", at=12)
    assert job.found() == [("lucky-use", "warning", ("head.bias",), (0, 1), 12)]
    assert "stage3_param_persistence_threshold" in job.finding().why


@pytest.mark.parametrize("guard", [Guard.HOOK, Guard.MANUAL])
def test_a_guarded_read_needs_no_luck(guard):
    job = Job()
    job.gather("head.weight", at=10, guard=guard)
    job.read("head.weight", at=12)
    assert job.found() == []


def test_the_size_of_a_resident_weight_is_lucky_only_in_the_users_code():
    job = Job()
    job.gather("head.weight", at=10)
    job.size("head.weight", at=(11, library("describe")))
    job.size("head.weight", at=12)
    assert job.found() == LUCKY


def test_a_write_in_a_read_only_block_stays_on_a_single_rank():
    job = Job(ranks=1)
    with job.gathered("head.weight", at=11):
        job.write("head.weight", at=12, shared=True)
    assert job.found() == [("lucky-use", "warning", ("head.weight",), (0,), 12)]
    assert "on one rank" in job.finding().why

"""`replaced-parameter`: a weight was swapped or untied while an engine or optimizer holds the old one."""

import pytest

from tests.support.builder import Job, advice, briefs, places
from zeroscope.trace.catalog import System
from zeroscope.trace.events import PARTITIONING, Replacement


def swap(job, module, at, holder, **fields):
    job.fact(Replacement(job.module_id(module), "weight", holder, job.stack(5), **fields), at, f"{module}.weight")


@pytest.mark.parametrize(
    ("how", "verb"), [({}, "was replaced"), ({"added": True}, "was added"), ({"untied": True}, "was untied")]
)
def test_a_change_after_the_wrapper_took_the_model_is_an_error(how, verb):
    job = Job(System.REPLICATED)
    swap(job, "head", 12, "DDP", **how)
    assert job.found() == [("replaced-parameter", "error", ("head.weight",), (0, 1), 12)]
    assert f"{verb} after DDP" in job.finding().title
    assert places(job.finding()) == {"old weight held": 5}


def test_sharding_after_the_optimizer_was_built_is_one_finding_for_all_its_lines():
    job = Job(System.FSDP2)
    swap(job, "body", 12, "AdamW", by="fully_shard")
    swap(job, "head", 13, "AdamW", by="fully_shard")
    assert job.found() == [("replaced-parameter", "error", ("body.weight", "head.weight"), (0, 1), 12)]
    assert "optimizer after the last call of `fully_shard`" in advice(job.finding())


def test_a_tie_that_partitioning_broke_names_both_weights():
    job = Job()
    job.fact(Replacement(job.module_id("head"), "body.weight", "", by=PARTITIONING, untied=True), 12, "head.weight")
    assert job.found() == [("replaced-parameter", "error", ("head.weight",), (0, 1), 12)]
    assert "untied from body.weight" in job.finding().title


def test_an_allowed_swap_is_set_aside():
    job = Job(System.REPLICATED)
    swap(job, "head", 12, "DDP", allowed=True)
    assert job.found() == []
    assert briefs(job.verdict().ignored) == [("replaced-parameter", "error", ("head.weight",), (0, 1), 12)]

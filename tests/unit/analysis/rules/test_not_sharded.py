"""`not-sharded`: a model that is meant to be partitioned is not, or is never released."""

import pytest

from tests.support.builder import Job
from zeroscope.trace.catalog import System
from zeroscope.trace.events import FSDP1, Blind, EngineName, Reason, Unsharded

BOTH = ("body.weight", "head.weight")


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (Reason.NEVER_RELEASED, "never released"),
        (Reason.OUTSIDE_MODEL, "without being part of the model"),
        (Reason.OUTSIDE_UNITS, "outside every FSDP2 unit"),
    ],
)
def test_a_weight_that_stays_whole_is_a_warning_with_its_size(reason, words):
    job = Job()
    job.fact(Unsharded((job.weight_id("head.weight"),), reason), at=12)
    assert job.found() == [("not-sharded", "warning", ("head.weight",), (0, 1), 12)]
    assert words in job.finding().title
    assert job.finding().label.startswith("1.02 kB")


@pytest.mark.parametrize(
    ("config", "found"),
    [
        ({"zero_optimisation": {"stage": 3}}, [("not-sharded", "error", BOTH, (0, 1), 7)]),
        ({"zero_optimization": {"stage3_max_reuse_distance": 0}}, [("not-sharded", "warning", BOTH, (0, 1), 7)]),
        ({"zero_optimization": {"stage": 0}}, []),
    ],
    ids=["misspelt", "settings with no stage", "meant"],
)
def test_stage_0_is_a_fault_only_where_the_configuration_meant_stage_3(config, found):
    job = Job(System.REPLICATED, engine=False)
    job.engine(EngineName.DEEPSPEED, at=7, stage=0, config=config)
    assert job.found() == found


@pytest.mark.parametrize(("ranks", "found"), [(2, [("not-sharded", "warning", ("head.weight",), (0, 1), 2)]), (1, [])])
def test_one_shard_is_too_few_only_for_several_ranks(ranks, found):
    job = Job(ranks=ranks, weights={})
    job.weight("head.weight", (8, 32), shards=1)
    assert job.found() == found


@pytest.mark.parametrize(("size", "found"), [(101, [("not-sharded", "note", ("head.bias",), (0, 1), 2)]), (100, [])])
def test_persistence_is_a_note_once_it_covers_over_half_of_the_model(size, found):
    job = Job(weights={"head.weight": (10, 10)})
    job.weight("head.bias", (size,), persistent=True)
    assert job.found() == found


def asking_for_fsdp(system):
    job = Job(system)
    job.fact(Unsharded((), Reason.ASKED_FOR, "FSDP", "`fsdp=True`"), at=5)
    return job


def test_a_request_for_sharding_is_unmet_once_the_model_trains_without_it():
    job = asking_for_fsdp(System.REPLICATED)
    assert job.found() == []
    job.step(at=30)
    assert job.found() == [("not-sharded", "error", (), (0, 1), 5)]
    assert "DDP took the model" in job.finding().why


def test_a_request_for_fsdp_is_met_by_either_version():
    first, second = asking_for_fsdp(System.PLAIN), asking_for_fsdp(System.FSDP2)
    first.fact(Blind(FSDP1), at=6)
    first.step(at=30)
    second.step(at=30)
    assert (first.found(), second.found()) == ([], [])


@pytest.mark.parametrize(
    ("system", "ranks", "found"),
    [(System.PLAIN, 2, [("not-sharded", "error", (), (0, 1), 30)]), (System.PLAIN, 1, []), (System.REPLICATED, 2, [])],
)
def test_several_ranks_that_nothing_joins_each_train_alone(system, ranks, found):
    job = Job(system, ranks)
    job.step(at=30)
    assert job.found() == found

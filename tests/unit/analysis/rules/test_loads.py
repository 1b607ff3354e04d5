"""Loads whose keys matched nothing, and loads that left the ranks with different weights."""

import pytest

from tests.support.builder import Job, advice, library
from zeroscope.trace.catalog import System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import EngineName, LoadedValues, Phase, Reason, Replica, UnmatchedKeys, Unsharded

HEAD = ("head.weight",)


def unmatched(ranks=(0, 1), **fields):
    job = Job(System.REPLICATED)
    given = {"matched": 0, "unused": 2, "key": "module.head.weight", "name": "head.weight", "direct": True} | fields
    job.on(*ranks).fact(UnmatchedKeys(0, (1,), "load_state_dict", **given), at=30)
    return job


@pytest.mark.parametrize(
    ("fields", "severity"),
    [
        ({"renamed": 2}, "error"),
        ({"nested": "model"}, "error"),
        ({}, "warning"),
        ({"unused": 0}, "warning"),
        ({"direct": False}, None),
        ({"unused": 0, "ranks": (1,)}, None),
        ({"matched": 9, "renamed": 1, "by_wrappers": True}, "error"),
        ({"matched": 1, "renamed": 2, "key": "net.head.weight"}, "warning"),
        ({"matched": 9, "renamed": 2, "key": "net.head.weight"}, None),
        ({"matched": 1, "renamed": 2, "key": "fc.weight"}, None),
    ],
)
def test_which_unmatched_keys_are_a_fault(fields, severity):
    assert unmatched(**fields).found() == ([("uninitialized", severity, HEAD, (0, 1), 30)] if severity else [])


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("module.head.weight", "head.weight"),
        ("head.weight", "module.head.weight"),
        ("model.head.weight", "net.head.weight"),
        ("blocks.0._orig_mod.fc.weight", "blocks.0.fc.weight"),
        ("a'b\".head.weight", "head.weight"),
    ],
)
def test_the_advised_renaming_gives_the_models_name(key, name):
    scope = {"state": {key: 1}}
    exec(unmatched(renamed=2, key=key, name=name).finding().advice[0].code, scope)
    assert scope["state"] == {name: 1}


def load(job, rank, digest="new", changed=(1,), events_ago=0):
    job.on(rank).fact(LoadedValues((1,), (digest,), changed, events_ago), at=30)


def train(job):
    job.call("Net", at=40)
    job.phase(Phase.BACKWARD, at=41)
    job.step(at=42)


def test_a_load_on_one_rank_is_the_finding_and_not_the_drift_that_follows():
    job = Job(System.REPLICATED)
    load(job, 0)
    train(job)
    for rank in (0, 1):
        job.on(rank).fact(Replica(job.group(), (8, 32), 1, f"own {rank}"), at=42, weight="head.weight")
    assert job.found() == [("replica-mismatch", "error", HEAD, (0,), 30)]
    assert job.finding().cause is FindingCause.LOAD_NOT_SENT and "src=0" in advice(job.finding())


@pytest.mark.parametrize(
    ("digest", "found"), [("new", []), ("other", [("replica-mismatch", "error", HEAD, (0, 1), 30)])]
)
def test_replicas_are_compared_after_a_load_on_every_rank(digest, found):
    job = Job(System.REPLICATED)
    job.fact(Replica(job.group(), (8, 32)), at=2, weight="head.weight")
    load(job, 0)
    load(job, 1, digest)
    train(job)
    assert job.found() == found


WRAPPER = (20, library("__init__", "torch/nn/parallel/distributed.py"))


@pytest.mark.parametrize(("at", "numel", "is_sent"), [(31, 256, True), (31, 1, False), (WRAPPER, 256, False)])
def test_only_the_programs_own_broadcast_of_that_size_sends_a_load(at, numel, is_sent):
    job = Job(System.REPLICATED)
    job.collective("broadcast", at, numel=numel, root=0)
    load(job, 0, events_ago=3)
    train(job)
    assert bool(job.found()) != is_sent


def test_a_load_that_is_wrapped_undone_or_used_alone_is_no_fault():
    wrapped, undone, alone = (Job(System.REPLICATED) for _ in range(3))
    wrapped.engine(EngineName.DDP, at=31)
    load(wrapped, 0, events_ago=1)
    load(undone, 0, changed=())
    load(alone, 0)
    alone.on(0).call("Net", at=35)
    for job in (wrapped, undone, alone):
        train(job)
        assert job.found() == []


@pytest.mark.parametrize(("rows", "severity"), [(10, "note"), (3_000_000, "warning")])
def test_a_model_that_is_loaded_before_zero_3_is_asked_for_is_judged_by_its_size(rows, severity):
    job = Job(weights={"head.weight": (rows, 1000)})
    job.fact(Unsharded((0,), Reason.LOADED_EARLY), at=8)
    assert job.found() == [("not-sharded", severity, HEAD, (0, 1), 8)]

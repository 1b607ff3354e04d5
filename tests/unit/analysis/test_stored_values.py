"""What analysis relies on to mean the same in a file from any release."""

import json
from typing import get_args

import pytest

from tests.support.builder import Job
from zeroscope.analysis.analyze import analyze
from zeroscope.trace.catalog import Placement, System
from zeroscope.trace.events import AnyDetail, Collective, Detail, Engine, EngineName, Purpose, Reason, Unsharded
from zeroscope.trace.file import load, save


@pytest.mark.parametrize(
    ("detail", "field", "known"),
    [
        (Collective, "purpose", Purpose.WEIGHTS),
        (Engine, "name", EngineName.DDP),
        (Unsharded, "reason", Reason.ASKED_FOR),
    ],
)
def test_an_open_enum_keeps_a_value_from_another_release(tmp_path, detail, field, known):
    job, theirs, ours = Job(System.REPLICATED), tmp_path / "theirs.json", tmp_path / "ours.json"
    job.collective("all_gather", at=10, purpose=Purpose.WEIGHTS)
    job.fact(Unsharded((0,), Reason.ASKED_FOR), at=11)
    save(theirs, job.run(), job.verdict())

    def loaded(path):
        return [getattr(one, field) for one in load(path)[0].catalog.details if isinstance(one, detail)]

    assert loaded(theirs)[0] is known
    document = json.loads(theirs.read_text())
    next(one for one in document["details"] if one["type"] == detail.__name__)[field] = "something new"
    theirs.write_text(json.dumps(document))
    run, _ = load(theirs)
    save(ours, run, analyze(run))
    assert [(type(value), value.value) for value in loaded(ours)] == [(type(known), "something new")]
    assert load(ours)[1].findings == ()


@pytest.mark.parametrize(
    ("text", "placements"),
    [
        ("", ()),
        ("Shard(0)", (Placement("", "Shard", 0),)),
        ("dp: Replicate, tp: Shard(-1)", (Placement("dp", "Replicate", None), Placement("tp", "Shard", -1))),
        ("Replicate, Shard(1)", (Placement("", "Replicate", None), Placement("", "Shard", 1))),
        ("dp, cp: Shard(0), a: b: Shard(1)", (Placement("dp, cp", "Shard", 0), Placement("a: b", "Shard", 1))),
    ],
)
def test_placements_come_back_from_their_text(text, placements):
    job = Job(System.DTENSOR, weights={})
    job.weight("head.weight", (8, 32), placement=text)
    assert job.catalog.parameters[0].placements == placements
    assert ", ".join(map(str, placements)) == text


def test_the_stored_tag_of_every_detail_is_fixed():
    tags = [
        "Blind", "Bypass", "Call", "Change", "Checksum", "Collective", "Engine", "Finished", "GatherContext", "Memory",
        "PhaseChange", "Plan", "Raised", "Replacement", "Replica", "Skipped", "Stall", "Unrepaired", "Unsharded", "Use",
        "WriteFate", "Load", "Unrestored", "Unwritten", "FlatStep", "GradientUse", "Gradients", "Untrained", "Update",
        "Inputs", "Draw", "Epoch",
        "StepSize", "Movement", "Rounded", "CutGradient", "ReadyTwice", "HiddenAttribute",
        "LoadedValues", "UnmatchedKeys", "InputDtype", "UnlikeWeights", "SyncedLog", "RunningBuffer",
        "SchedulerStep",
        "Resaved", "BeforeSharding", "OrderDropped", "Footprint", "Peak", "LargeTensors", "Asked", "Halted",
        "LightCall", "Sighting", "Refusal", "Rows", "StageChange",
    ]  # fmt: skip
    for details in (Detail.__subclasses__(), get_args(AnyDetail)):
        assert sorted(detail.__struct_config__.tag for detail in details) == sorted(tags)
        assert {detail.__struct_config__.tag_field for detail in details} == {"type"}

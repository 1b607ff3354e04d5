"""Each system has its own capabilities, words and advice."""

import pytest

from tests.support.builder import Job, advice, library, line
from zeroscope.analysis.systems.registry import PROVIDERS, provider_of_engine, providers_in
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Access, EngineName, Guard, Purpose, Reason, Replacement, Route, Unsharded

DEEPSPEED_WORDS = ("deepspeed", "zero-3", "zero.init", "gatheredparameters", "modifier_rank", "stage3_", ".ds_", "z3")


def test_every_system_has_a_provider_and_capabilities():
    described = {system.value: PROVIDERS[system].described for system in System}
    assert described == {
        "plain": "not sharded",
        "replicated": "replicated",
        "dtensor": "laid out as DTensors",
        "fsdp1": "sharded by FSDP1",
        "autotp": "sliced by AutoTP",
        "experts": "of experts that differ by rank",
        "fsdp2": "sharded by FSDP2",
        "zero3": "partitioned by ZeRO-3",
    }
    able = {system.value: {name for name, has in system.capabilities._asdict().items() if has} for system in System}
    assert able == {
        "plain": set(),
        "replicated": {"manages"},
        "dtensor": {"manages", "shards"},
        "fsdp1": {"manages", "shards", "gathers", "frees_aliases"},
        "autotp": {"manages", "shards"},
        "experts": {"manages", "shards"},
        "fsdp2": {"manages", "shards", "gathers", "frees_aliases"},
        "zero3": {"manages", "shards", "gathers", "has_placeholders"},
    }


def test_every_engine_has_its_systems_provider_and_an_unknown_one_the_plain():
    systems = {name.value: provider_of_engine(name).system for name in (*EngineName, EngineName("Megatron"))}
    assert systems == {
        "DeepSpeed": "zero3",
        "FSDP1": "fsdp1",
        "FSDP2": "fsdp2",
        "DDP": "replicated",
        "tensor parallel": "dtensor",
        "Megatron": "plain",
    }


def test_a_run_has_the_providers_of_its_weights_only():
    job = Job(System.FSDP2)
    job.weight("norm.weight", (32,), System.PLAIN)
    assert {provider.system for provider in providers_in(job.catalog)} == {"fsdp2", "plain"}


def findings_of_many_faults(system):
    job = Job(system)
    job.release("head.weight", at=9)
    job.read("head.weight", at=10)
    job.size("head.weight", at=11)
    job.write("head.weight", at=12)
    job.on(0).save("head.weight", at=13)
    job.read("head.weight", at=14, route=Route.STALE_ALIAS, origin=8)
    job.use(Access.BACKWARD, "head.weight", at=15, origin=16)
    job.use(Access.MIX, "head.weight", at=17)
    job.gather("body.weight", at=20, guard=Guard.HOOK)
    job.write("body.weight", at=21)
    job.release("body.weight", at=20)
    job.gather("body.weight", at=22)
    job.read("body.weight", at=23)
    job.size("body.weight", at=24)
    job.write("body.weight", at=25)
    job.fact(Unsharded((job.weight_id("body.weight"),), Reason.NEVER_RELEASED), at=26)
    job.fact(Replacement(job.module_id("head"), "weight", "AdamW"), 27, "head.weight")
    for rank, child in enumerate(["body", "head"]):
        job.on(rank).call(child, at=30)
        job.on(rank).collective("all_gather", at=30, weights=[f"{child}.weight"], purpose=Purpose.WEIGHTS)
    job.on(1).exit(signal="SIGKILL", fault=40)
    return job.verdict().findings


def naming_deepspeed(findings):
    texts = [(one.site.line, f"{one.title} {one.label} {one.why} {advice(one)}".lower()) for one in findings]
    return sorted(line for line, text in texts if any(word in text for word in DEEPSPEED_WORDS))


@pytest.mark.parametrize("system", [system for system in System if system is not System.ZERO3])
def test_a_weight_of_another_system_gets_no_advice_on_deepspeed(system):
    findings = findings_of_many_faults(system)
    assert {finding.site.line for finding in findings} >= {10, 11, 12, 14, 15, 17, 21, 23, 24, 25, 26, 27, 30, 40}
    assert naming_deepspeed(findings) == []


def test_the_same_faults_under_zero_3_do_get_it():
    assert naming_deepspeed(findings_of_many_faults(System.ZERO3)) == [10, 11, 12, 13, 17, 21, 23, 24, 25, 26, 30, 40]


def test_in_a_run_with_two_systems_advice_follows_the_weight():
    job = Job()
    job.weight("encoder.weight", (8, 8), System.FSDP2, model="Teacher")
    job.read("head.weight", at=10)
    job.use(Access.MIX, "encoder.weight", at=11)
    findings = job.verdict().findings
    assert naming_deepspeed(findings) == [10]
    assert "full_tensor()" in advice(findings[1])


@pytest.mark.parametrize("system", [System.ZERO3, System.FSDP2, System.DTENSOR])
def test_a_fault_in_the_loader_of_transformers_is_put_down_to_zero_init_only_under_zero_3(system):
    job = Job(system, versions=(("transformers", "4.57.0"),))
    job.write("head.weight", at=(10, library("PreTrainedModel.from_pretrained", "transformers/modeling_utils.py")))
    assert naming_deepspeed([job.finding()]) == [10] * (system is System.ZERO3)
    assert ("Load the model before" in advice(job.finding())) == (system is System.ZERO3)


@pytest.mark.parametrize(
    ("system", "block", "expected"),
    [
        (System.ZERO3, library("GatheredParameters.__enter__"), True),
        (System.ZERO3, line(5, "Evaluation.__enter__"), False),
        (System.FSDP2, line(5, "Evaluation.__enter__"), False),
        (System.FSDP2, library("GatheredParameters.__enter__"), False),
    ],
)
def test_a_gather_on_one_rank_gets_the_advice_of_the_system_that_holds_its_weight(system, block, expected):
    job = Job()
    job.weight("encoder.weight", (8, 8), system, model="Teacher")
    job.on(0).issue("all_gather", at=(10, block), weights=["encoder.weight"], purpose=Purpose.WEIGHTS)
    assert ("GatheredParameters" in advice(job.finding())) == expected


def test_a_router_of_another_system_is_not_made_a_leaf_of_zero_3():
    job = Job()
    for name in ("left", "right"):
        job.weight(f"{name}.weight", (8, 8), System.FSDP2, model="Teacher")
    for rank, child in enumerate(["left", "right"]):
        job.on(rank).call(child, at=8)
        job.on(rank).collective("all_gather", at=10, weights=[f"{child}.weight"], module=child)
    assert "Have `Teacher` call all its children" in advice(job.finding())
    assert naming_deepspeed([job.finding()]) == []

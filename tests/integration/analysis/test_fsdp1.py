"""FSDP1 on real ranks. `test_unchanged.py` runs its correct programs, under each setting."""

import pytest

from tests.support.advice import follow_advice
from tests.support.fsdp1_programs import FAULTS, program
from tests.support.zero_program import alarms, assert_clean
from zeroscope.trace.events import Change, Collective, Kind, Use

NAMES = ["embed.weight", "head.weight", "head.bias"]
NAMES += [f"blocks.{block}.{layer}.{part}" for block in "01" for layer in ("up", "down") for part in ("weight", "bias")]
WRONG = [(name, originals) for name, (modes, _) in FAULTS.items() for originals in modes]
EDITED = {
    "a state_dict on one rank", "a summon on one rank",
}  # fmt: skip
"""The faults whose advice is an edit of the source."""


@pytest.mark.parametrize(("name", "originals"), WRONG)
def test_a_fault_is_found_at_its_line(run_program, name, originals):
    fault = FAULTS[name][1]
    ran = run_program(program(fault.wrong, originals))
    finding, text = alarms(ran)[0], ran.trace.report("text")
    assert (finding.kind, finding.severity, finding.site.line) == (fault.kind, fault.severity, ran.line("#!")), text
    assert fault.weight in finding.parameters and len(alarms(ran)) == 1, text
    follow_advice(run_program, ran, fault.advice, name in EDITED)
    words = f"{finding.title} {finding.label} {finding.why}"
    assert not any(word in words for word in ("placeholder", "DTensor", "_fsdp_wrapped_module", "_flat_param")), text


@pytest.mark.parametrize("originals", [True, False])
def test_the_advice_mends_each_fault(run_program, originals):
    mended = [fault.right for modes, fault in FAULTS.values() if originals in modes]
    ran = run_program(program("\n".join(mended), originals))
    assert_clean(ran)
    assert not ran.trace.findings and not ran.trace.verdict.unseen


def test_a_norm_that_is_summed_over_the_ranks_is_recorded_with_its_excuse(run_program):
    code = """
        model = wrap(Net())
        squares = sum(p.detach().pow(2).sum() for p in model.parameters())
        dist.all_reduce(squares)
    """
    ran = run_program(program(code, originals=True))
    assert not ran.trace.findings
    assert {use.excuse for use in ran.trace.run.catalog.details if isinstance(use, Use)} == {"combined"}


@pytest.mark.parametrize("originals", [True, False])
def test_weights_keep_their_names_shapes_and_shards(run_program, originals):
    code = """
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
        apply_activation_checkpointing(net := Net(), check_fn=lambda module: module is net.blocks[0])
        model = wrap(net, sync_module_states=True)
        apply_activation_checkpointing(model, check_fn=lambda module: module is net.blocks[1].module)
        train(model)
    """
    ran = run_program(program(code, originals))
    assert_clean(ran)
    run = ran.trace.run
    weights = run.catalog.parameters
    assert sorted(weight.name for weight in weights) == sorted(NAMES)
    assert {(weight.system, weight.shards) for weight in weights} == {("fsdp1", 2)}
    assert {weight.name: weight.shape for weight in weights}["blocks.1.up.weight"] == (16, 8)
    assert not any("wrapped" in module.path for module in run.catalog.modules)
    for number, weight in enumerate(weights):
        cuts = [(shard.start, shard.stop) for rank in run.ranks for shard in rank.shards if shard.parameter == number]
        assert [index for cut in cuts for index in range(*cut)] == list(range(weight.numel))
    details = run.catalog.details
    changes = {(detail.state.value, detail.cause.value) for detail in details if isinstance(detail, Change)}
    assert changes >= {("partitioned", "FullyShardedDataParallel"), ("partitioned", "backward hook")}
    assert changes >= {("gathered", "forward hook"), ("partitioned", "forward hook"), ("gathered", "prefetch")}
    for operation, purpose in (("all_gather", "weights"), ("reduce_scatter", "gradients")):
        issued = [detail for detail in details if isinstance(detail, Collective) and detail.purpose == purpose]
        assert {event.operation for event in issued} == {operation}
        assert {weights[number].name for event in issued for number in event.parameters} == set(NAMES)
    assert len(run.ranks[0].positions(Kind.ENTER)) == len(run.ranks[0].positions(Kind.EXIT))


def test_no_shard_is_replicated_and_an_ignored_module_plain(run_program):
    code = """
        net = Net()
        ignored = [net.embed.requires_grad_(False)]
        train(model := wrap(net, ignored_modules=ignored, sharding_strategy=ShardingStrategy.NO_SHARD))
        sum(p.norm() for p in model.parameters())
    """
    ran = run_program(program(code, originals=False))
    assert_clean(ran)
    systems = {weight.name: weight.system for weight in ran.trace.run.catalog.parameters}
    assert systems == {name: "plain" if name == "embed.weight" else "replicated" for name in NAMES}


def test_a_hybrid_mesh_cuts_within_a_group_and_tensor_parallel_units_are_named_as_not_seen(run_program):
    code = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for strategy in (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2):
            train(wrap(Net(), sharding_strategy=strategy, device_mesh=mesh))
        x, net = torch.arange(6), Net()
        parallelize_module(net.blocks[0], mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        train(wrap(net, device_mesh=mesh["dp"]))
    """
    ran = run_program(program(code, originals=True), ranks=4)
    assert_clean(ran)
    assert {weight.shards for weight in ran.trace.run.catalog.parameters if weight.system == "fsdp1"} == {2}
    (unseen,) = ran.trace.verdict.unseen
    assert "tensor-parallel weights" in unseen

"""A fault of capture's own never reaches the program, and never passes for a clean run."""

import json
from pathlib import Path

import pytest

import zeroscope
from tests.support.zero_program import alarms, assert_clean, assert_no_alarm, program, results

INJECT = {"inject.py": (Path(__file__).parents[2] / "support" / "inject.py").read_text()}
ZERO3 = """
    def work():
        torch.manual_seed(0)
        with partitioning():
            net = Net()
        initialize(net)
        with Gathered(net.head.weight, modifier_rank=0):
            net.head.weight.data.mul_(2)
            whole = copy.deepcopy(net.head.weight).sum().item(), nn.Parameter(net.head.weight.data).sum().item()
            torch.save(net.head.weight.data, io.BytesIO())
        try:
            engine(torch.ones(3))
        except RuntimeError as error:
            whole += (str(error),)
        return train(2), whole, net.body.weight.ds_numel
"""
TORCH = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    mesh = init_device_mesh("cpu", (2,))
    zeroscope.capture.model.replicas._EARLY = 10**6
    wrappers = [
        nn.parallel.DistributedDataParallel,
        lambda net: fully_shard(net, mesh=mesh),
        lambda net: parallelize_module(net, mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()}),
    ]
    def work():
        losses = []
        for wrap in wrappers:
            torch.manual_seed(0)
            net = wrap(Net())
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
            for _ in range(2):
                loss = net(torch.ones(4, 16)).pow(2).mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return losses
"""
EVERY_SITE = """
    import inject
    tell(inject.until_no_site_is_new(work))
"""
BREAK_ONE = """
    from zeroscope.capture.context import Context
    change, Context.change = Context.change, None
    train()
    Context.change = change
"""


@pytest.mark.parametrize(
    ("work", "some"),
    [
        (ZERO3, {"Engines._hold", "UseRecorder.record", "Recorder.define", "Stacks._describe", "Collectives.issue"}),
        (TORCH, {"Ddp._expect_reduction", "Fsdp2._members", "DTensors._adopt", "Digests._record"}),
    ],
    ids=["deepspeed", "torch"],
)
def test_an_exception_at_every_site_changes_no_result(run_program, tmp_path, work, some):
    ran = run_program(program((3, work + EVERY_SITE)), files=INJECT, checksums=True, timeout=280)
    assert_no_alarm(ran)
    (struck,) = results(ran)
    assert some <= set(struck) and len(struck) > 80
    ran.trace.save(tmp_path / "run.zeroscope.json")
    assert "zeroscope itself failed" in zeroscope.load(tmp_path / "run.zeroscope.json").verdict.unseen[0]


def test_a_placeholder_is_still_found_after_a_fault(run_program):
    ran = run_program(program((3, "    initialize(Net())" + BREAK_ONE + "    train()\n    model.head.weight.sum()")))
    assert [(finding.kind, finding.site.line) for finding in alarms(ran)] == [
        ("unguarded-read", ran.line("head.weight.sum()"))
    ]
    assert "(TypeError in its parameters.py" in ran.trace.verdict.unseen[0]


def test_a_fault_fails_a_strict_run(run_program):
    ran = run_program(program((3, "    initialize(Net())" + BREAK_ONE)), strict=True)
    assert not alarms(ran) and ran.trace.verdict.failed


def test_a_collective_that_one_rank_failed_to_record_is_no_deadlock(run_program):
    body = """
    import time
    from zeroscope.capture.collectives.c10d import Collectives
    issue = Collectives.issue
    Collectives.issue = issue if rank else None
    dist.all_reduce(torch.ones(3))
    Collectives.issue = issue
    time.sleep(3 * rank)
    dist.barrier()
    """
    assert_no_alarm(run_program(program((3, body))))


def test_an_exception_from_the_programs_signal_handler_reaches_the_program(run_program):
    body = """
    import signal
    from zeroscope.capture.context import Context
    def expire(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, expire)
    enter, Context.enter_phase = Context.enter_phase, lambda *_: signal.raise_signal(signal.SIGALRM)
    try:
        Net()(x)
    except TimeoutError:
        tell("expired")
    Context.enter_phase = enter
    """
    ran = run_program(program((3, body)))
    assert results(ran) == ["expired"] and "itself failed" not in ran.trace.report("text")


ANY_TYPE = """
    import enum, numpy as np
    from hypothesis import given, settings, strategies as st

    class Text(str):
        pass

    small = enum.IntEnum("Small", {f"n{number}": number for number in range(9)})
    ranks = st.sampled_from([int, np.int64, np.int32, np.uint8, small])
    sizes = ranks | st.sampled_from([np.array, torch.tensor])
    texts = st.sampled_from([str, np.str_, Text])
    names = st.sampled_from(["layer", "caf\\xe9", os.fsdecode(b"caf\\xe9"), "a b", "<b>", "\\n"])

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(ranks, ranks, sizes, st.sampled_from([list, tuple]), texts, names)
    def check(as_rank, as_root, as_size, as_list, as_text, name):
        group = dist.new_group(as_list(map(as_rank, range(2))))
        sent = torch.full((int(as_size(3)),), float(rank))
        dist.broadcast(sent, as_root(1), group)
        assert sent.tolist() == [1, 1, 1]
        net = nn.Sequential()
        net.add_module(as_text(name), nn.Linear(as_size(4), as_size(2)))
        net.register_parameter(as_text(name + "s"), nn.Parameter(torch.zeros(as_size(4))))
        deepspeed.zero.Init(module=net, config_dict_or_path=config)
        with Gathered(list(net.parameters()), modifier_rank=as_root(1)):
            net[0].bias.data.fill_(7)
        with Gathered(list(net.parameters())):
            assert net(torch.zeros(1, 4)).tolist() == [[7, 7]]
    check()
"""


def test_ranks_sizes_and_names_of_any_type_are_recorded(run_program, tmp_path):
    ran = run_program(program((3, ANY_TYPE)))
    assert_clean(ran)
    assert not ran.trace.verdict.unseen
    ran.trace.save(tmp_path / "run.zeroscope.json")
    modifiers = {
        detail.get("modifier_rank") for detail in json.loads((tmp_path / "run.zeroscope.json").read_text())["details"]
    }
    assert modifiers == {None, 1}


JIT = """
    import warnings
    def traced(net):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = torch.jit.trace(net, x)(x).shape[1]
            except RuntimeError as error:
                outcome = str(error)[:14]
        ours = [one for one in caught if one.category is torch.jit.TracerWarning and "/capture/" in one.filename]
        tell([outcome, list(map(str, ours))])
    traced(Net())
    initialize(Net())
    train()
    traced(model)
"""


def test_jit_trace_ends_as_it_does_unwatched(run_program):
    ran = run_program(program((3, JIT)))
    assert results(ran) == [[5, []], ["Tried to trace", []]]  # torch itself refuses a collective in a trace
    assert "itself failed" not in ran.trace.report("text")

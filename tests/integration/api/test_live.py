"""Real ranks, paused."""

import os
import signal
import threading

import numpy as np
import pytest

import zeroscope
from tests.support.waiting import eventually
from zeroscope import LiveError
from zeroscope.trace.events import Kind
from zeroscope.trace.run import Ending

TIMELESS = set(Kind) - {Kind.WAIT, Kind.DONE, Kind.FACT}
ZERO = """\
import os, sys, time
import deepspeed, torch, torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Tanh())
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden)  # inside

def truth():
    found = {}
    for name, p in model.named_parameters():
        with deepspeed.zero.GatheredParameters(p):
            found[name, "weight"] = p.detach().clone()
        found[name, "grad"], found[name, "master"] = safe_get_full_grad(p), safe_get_full_fp32_param(p)
        found[name, "exp_avg"] = safe_get_full_optimizer_state(p, "exp_avg")
    return found

offload = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}} if "offload" in sys.argv else {}
config = {
    "train_micro_batch_size_per_gpu": 4,
    "bf16": {"enabled": "offload" in sys.argv},
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, **offload},
}
torch.manual_seed(0)
model = Net()
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
rank = dist.get_rank()
torch.manual_seed(rank)
for step in range(4):
    loss = engine(torch.randn(4, 5).to(model.head.weight.dtype)).float().square().mean()
    engine.backward(loss)
    engine.step()  # update
    print(rank, loss.item().hex())
if "fault" in sys.argv:
    scale = 3
    penalty = model.head.weight.square().sum() * scale  # fault
    raise KeyError("late")
"""


def line(mark):
    return next(number for number, text in enumerate(ZERO.splitlines(), 1) if text.endswith(f"# {mark}"))


@pytest.fixture
def debug(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(breaks, text=ZERO, ranks=2, **options):
        (tmp_path / "train.py").write_text(text)
        started.append(zeroscope.debug("train.py", ranks, breaks, quiet=True, **options))
        return started[-1]

    yield start
    for live in started:
        live.stop()


def reasons(positions):
    return {position.reason for position in positions}


def story(trace):
    """What the ranks printed, and all their events but those that depend on timing: waits and stalls."""
    printed = sorted(line.text for line in trace.run.output if not line.chatter)
    return printed, [rank.rows[["kind", "subject"]][rank.positions(*TIMELESS)].tolist() for rank in trace.run.ranks]


def test_a_run_that_was_paused_stepped_and_peeked_at_is_bit_identical(debug):
    live = debug(["module:body", "gather:head.weight", "release:head.bias", "step:2"])
    seen = set()
    for move in ["event", "module", "out", *[None] * 3, "step", "event", "event", *[None] * 8]:
        seen |= reasons(live.step(move) if move else live.resume())
        live.peek("head.weight"), live.summary("body.0.weight"), live.locals(1), live.eval("model.head.weight.shape")
    assert {"head.weight is gathered", "head.bias is partitioned", "step 2 begins"} <= {x.split(" (")[0] for x in seen}
    trace, plain = live.finish(), zeroscope.run("train.py", 2, quiet=True)
    assert len(story(plain)[0]) == 8 and story(trace) == story(plain)
    assert (trace.findings, trace.verdict.failed) == ((), False)


@pytest.mark.parametrize(("ranks", "words"), [(2, []), (3, []), (2, ["offload"]), (3, ["offload"])])
def test_peeked_values_equal_deepspeeds(debug, ranks, words):
    live = debug([f"line:{line('update')}"], ranks=ranks, args=words)
    live.resume()
    parts = ("weight", "grad", "master", "exp_avg")
    peeked = {(weight.name, part): live.peek(weight.name, part) for _, weight in live.weights() for part in parts}
    corner = live.peek("0.weight", index=np.s_[6, ::-2])
    summary = live.summary("body.0.weight", "grad")
    sliced = live.summary("body.0.weight", index=np.s_[2:6, 1])
    truth = live.eval("truth()")[0]
    column = truth["body.0.weight", "weight"][2:6, 1]
    assert (sliced.statistics.count, sliced.statistics.mean) == (4, pytest.approx(column.mean(), abs=1e-6))
    assert repr(sliced).startswith("body.0.weight [7, 5], slice [2:6, 1]\n  slice ")
    assert peeked.keys() == truth.keys() and len(truth) == 16
    for key, expected in truth.items():
        assert expected.any() and peeked[key].shape == expected.shape, key
        np.testing.assert_array_equal(peeked[key], expected, str(key))
    np.testing.assert_array_equal(corner, truth["body.0.weight", "weight"][6, ::-2])
    gradient = truth["body.0.weight", "grad"]
    assert (summary.statistics.count, summary.statistics.maximum) == (35, gradient.max())
    assert summary.statistics.std == pytest.approx(gradient.std(), rel=1e-5)
    assert np.bincount(summary.owners.ravel()).tolist() == ([18, 17] if ranks == 2 else [12, 12, 11])


@pytest.mark.parametrize("words", [[], ["offload"]])
def test_a_peeked_gradient_is_this_steps_or_there_is_none(debug, words):
    text = ZERO.replace('"bf16":', '"gradient_accumulation_steps": 2, "bf16":').replace("range(4)", "range(6)")
    hook = "if step == 2: hidden.register_hook(lambda _: breakpoint())"
    text = text.replace("return self.head(", f"{hook}\n        return self.head(")
    live = debug(["step:0", "step:1", f"line:{line('update') + 1}"], text, args=words)

    def refused(name, why):
        with pytest.raises(LiveError, match=why):
            live.peek(name, "grad")

    refused("head.weight", "has no grad now")
    live.resume(), live.resume()
    last_step = live.peek("head.weight", "grad")
    assert reasons(live.resume()) == {"step 1 begins"}
    refused("head.weight", "has no grad now")
    assert reasons(live.resume()) == {"breakpoint()"}
    refused("head.weight", "waits in the reduce bucket")
    refused("body.0.weight", "has no grad now")
    live.resume()
    first_half = live.peek("head.weight", "grad")
    assert live.eval("step") == [2, 2] and first_half.any() and (first_half != last_step).any()
    live.resume()
    np.testing.assert_array_equal(live.peek("head.weight", "grad"), live.eval("truth()")[0]["head.weight", "grad"])


def test_a_weights_state_names_what_holds_it(debug):
    block = "with deepspeed.zero.GatheredParameters(model.head.weight):\n    breakpoint()\n"
    text = ZERO.replace("range(4)", "range(1)").replace('threshold": 0', 'threshold": 1') + block
    live = debug(["step:0"], text)

    def told(name="head.weight"):
        first, second = live.state(name)
        assert (first.rank, second.rank, first.state, first.reason) == (0, 1, second.state, second.reason)
        return f"{first.state}: {first.reason}"

    assert told().startswith("partitioned: cut by deepspeed.initialize at train.py, line ")
    seen = set()
    while reasons(live.step()) != {"breakpoint()"}:
        seen |= {told(), told("head.bias")}
    assert {
        "gathered: held by the forward of head",
        "gathered: held by the backward of head",
        "gathered: persistent; nothing holds it now",
        "in flight: requested for the forward of head",
        "partitioned: released by a backward hook",
    } <= seen
    assert told() == f"gathered: held by GatheredParameters at train.py, line {len(ZERO.splitlines()) + 1}"
    assert live.show_pinned("rank + 1") == ({0: "1", 1: "2"}, False)
    assert live.show_pinned("dist.barrier()")[1] and not live.show_pinned("dist.get_rank()")[1]


SHARDED = """\
import os, torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

world = int(os.environ["WORLD_SIZE"])
mesh = init_device_mesh("cpu", (2, 2) if world == 4 else (world, 1), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
if world == 4:
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
for unit in (model[0], model[2], model):
    fully_shard(unit, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
model(torch.randn(4, 6)).sum().backward()
optimizer.step()
parts = {"weight": lambda p: p, "grad": lambda p: p.grad, "exp_avg": lambda p: optimizer.state[p]["exp_avg"]}
truth = {(name, part): get(p).full_tensor() for name, p in model.named_parameters() for part, get in parts.items()}
breakpoint()
model[0].register_forward_hook(lambda *_: breakpoint(), prepend=True)
model(torch.randn(4, 6))
"""


@pytest.mark.parametrize("ranks", [2, 3, 4], ids=["fsdp2", "uneven", "with tensor parallel"])
def test_peeked_values_equal_full_tensor(debug, ranks):
    live = debug([], SHARDED, ranks)
    truth = live.eval("truth", ranks=0)[0]
    assert len(truth) == 12
    for (name, part), expected in truth.items():
        np.testing.assert_array_equal(live.peek(name, part), expected, f"{name} {part}")
    assert live.summary("0.weight", index=np.s_[1:7, 2]).statistics.maximum == truth["0.weight", "weight"][1:7, 2].max()
    for part, expression in {
        "weight": "model.state_dict()",
        "grad": "{name: p.grad for name, p in model.named_parameters()}",
        "exp_avg": "{name: optimizer.state[p]['exp_avg'] for name, p in model.named_parameters()}",
    }.items():
        pulled = live.pull(expression)[ranks - 1]
        assert len(pulled) == 4
        for name, values in pulled.items():
            np.testing.assert_array_equal(values, truth[name, part], f"{name} {part}")
    with pytest.raises(LiveError, match=r"a DTensor of \[8, 6\], of which ranks? 1.* sent no shard"):
        live.pull("model[0].weight * 2 if os.environ['RANK'] == '0' else None")
    assert reasons(live.resume()) == {"breakpoint()"}
    assert {(one.state, one.reason) for one in live.state("0.weight")} == {("gathered", "held for the forward of 0")}
    np.testing.assert_array_equal(live.peek("0.weight", index=np.s_[1:7, 2]), truth["0.weight", "weight"][1:7, 2])


FLAT = """\
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
torch.distributed.init_process_group("gloo")
flat, own = (FSDP(torch.nn.Linear(5, 7), device_id=torch.device("cpu"), use_orig_params=use) for use in (False, True))
own(torch.ones(2, 5)).sum().backward()
breakpoint()
"""


def test_an_fsdp1_gradient_is_pulled_whole_and_a_flat_parameter_is_refused(debug):
    live = debug([], FLAT)
    np.testing.assert_array_equal(live.pull("next(own.parameters()).grad")[1], np.full((7, 5), 2))
    with pytest.raises(LiveError, match="flat parameter"):
        live.pull("list(flat.parameters())")


def test_a_finding_pauses_before_its_operator_and_an_exception_after_it(debug):
    live = debug(["finding", "exception"], args=["fault"])
    positions = live.where()
    assert [(position.state, position.site.line) for position in positions] == [("paused", line("fault"))] * 2
    assert positions[0].reason.startswith("error[unguarded-read]: head.weight")
    assert live.eval("(rank * scale, 'penalty' in globals())") == [(0, False), (3, False)]
    assert (live.trace.run.about.ending, live.trace.findings[0].kind) == (Ending.PAUSED, "unguarded-read")
    assert reasons(live.resume()) == {"KeyError: 'late'"}
    assert live.eval("penalty", ranks=[1]) == [0]
    assert live.finish().run.about.ending is Ending.FAILED
    with pytest.raises(LiveError, match="the run is over"):
        live.eval("1")


def test_stepping_and_looking(debug):
    live = debug([f"line:{line('inside')}"])
    variables = live.locals(1)
    assert list(variables) == ["self", "x", "hidden"] and variables["hidden"].startswith("float32[4, 7]: mean ")
    assert live.eval("[x.shape, self, [len(hidden) for _ in 'a']]", ranks=0) == [
        "[torch.Size([4, 5]), <Net module>, [4]]"
    ]
    assert live.eval("x.shape, [len(hidden) for _ in 'a']", ranks=0) == [((4, 5), [4])]
    assert live.show("self.head.weight")[0].startswith("float32[1, 7]")
    assert "hidden" not in live.locals(frame=0)
    assert reasons(live.step("module")) == {"entering the forward of head"}
    assert reasons(live.step("out")) == {"leaving the forward of head"}
    assert reasons(live.step("out")) == {"leaving the forward of Net"}
    before = len(live.trace.run.ranks[0].positions(*TIMELESS))
    live.step()
    assert len(live.trace.run.ranks[0].positions(*TIMELESS)) == before + 1
    assert [(position.reason, position.step) for position in live.step("step")] == [("step 1 begins", 1)] * 2
    for wrong, message in [
        (lambda: live.eval("1 / rank"), "^rank 0: ZeroDivisionError"),
        (lambda: live.eval("1", ranks=[2]), "there is no rank 2"),
        (lambda: live.peek("head.wieght"), "did you mean head.weight"),
        (lambda: live.peek("weight"), "fits 2 weights"),
        (lambda: live.peek("head.weight", "velocity"), "has no velocity"),
        (lambda: live.peek("head.weight", index=5), "axis of length 1"),
        (lambda: live.step("over"), "one of event, module"),
    ]:
        with pytest.raises(LiveError, match=message):
            wrong()
    assert live.stop().run.about.ending is Ending.INTERRUPTED


ONE_PAUSES = """\
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1))
rank, layer = dist.get_rank(), torch.nn.Linear(2, 2)
dist.barrier()
if rank == 0:
    breakpoint()
while rank == 2 and not os.path.exists("go"):
    layer(torch.ones(2)), time.sleep(0.01)
dist.barrier()
print("done")
"""


def test_the_other_ranks_halt_or_wait_and_no_time_out_trips(debug):
    live = debug([], ONE_PAUSES, ranks=3, hang_after=1.5, timeout=3)
    expected = [("paused", "breakpoint()", 6), ("waiting", "in barrier", 9), ("paused", "another rank paused", 8)]
    assert [(position.state, position.reason, position.site.line) for position in live.where()] == expected
    assert live.eval("time.sleep(2) or open('go', 'w').close() or rank") == [0, 1, 2]
    assert live.peek("weight").shape == (2, 2)
    trace = live.finish()
    assert (trace.run.about.ending, trace.findings) == (Ending.FINISHED, ())


def test_an_expression_that_blocks_can_be_interrupted(debug):
    live = debug(["line:4"], ONE_PAUSES)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(LiveError, match=r"interrupted on ranks 0-1\. The run can go on"):
        live.eval("time.sleep(600)")
    with pytest.raises(LiveError, match=r"interrupted on rank 1\. The run can go on"):
        live.eval("[0 for _ in iter(int, 1) if _]", ranks=1, timeout=0.2)
    assert live.resume()[0].reason == "breakpoint()"
    # The sleeping thread and the one that answers are left. One that has just answered may take a moment to end.
    threads = "[thread.name for thread in __import__('threading').enumerate()].count('zeroscope question')"
    assert eventually(lambda: live.eval(threads) == [2, 2])
    with pytest.raises(LiveError, match=r"inside a collective on rank 0\. The run cannot go on"):
        live.eval("dist.barrier(), dist.barrier()", ranks=0, timeout=0.5)
    with pytest.raises(LiveError, match="cannot go on"):
        live.resume()
    assert live.eval("rank") == [0, 1]


def test_an_interrupt_pauses_ranks_that_were_resumed(debug):
    live = debug([], "import torch\nlayer = torch.nn.Linear(1, 1)\nbreakpoint()\nwhile True: layer(torch.ones(1))")
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    assert [(position.state, position.reason, position.site.line) for position in live.resume()] == [
        ("paused", "on request", 4)
    ] * 2


def test_a_rank_that_is_lost_during_a_pause(debug):
    live = debug(["line:4"], ONE_PAUSES)
    with pytest.raises(LiveError, match="rank 1: the rank is gone"):
        live.eval("os.kill(os.getpid(), 9)", ranks=1)
    assert [position.state for position in live.where()] == ["paused", "gone"]
    assert [(finding.kind, finding.ranks) for finding in live.finish().findings] == [("crash", (1,))]


def test_a_function_and_a_huge_weight(monkeypatch):
    monkeypatch.setattr("zeroscope.api.live.MOST_VALUES", 1 << 19)
    width = 1 << 10

    def train():
        import torch

        table = torch.nn.Identity()
        table.weight = torch.nn.Parameter(torch.arange(width, dtype=torch.float32).expand(width, width))
        table(None)
        breakpoint()

    with zeroscope.debug(train, ranks=2, quiet=True) as live:
        with pytest.raises(LiveError, match="too large to fetch whole"):
            live.peek("weight")
        assert live.peek("weight", index=np.s_[-1, :3]).tolist() == [0, 1, 2]
        summary = live.summary("weight")
        assert (summary.values.shape, summary.values[0, 1]) == ((128, 128), 8)
        assert (summary.statistics.count, summary.statistics.mean) == (width * width, 511.5)
        assert "an even sample" in summary._repr_html_() and "ranks 0-1" in repr(summary)


REPLICATED = ZERO.replace('"stage": 3', '"stage": int(sys.argv[1])').replace(
    '"offload" in sys.argv},', '"bf16" in sys.argv},'
)


@pytest.mark.parametrize("words", [["1"], ["2"], ["2", "bf16"]])
def test_peeked_values_below_stage_3_equal_deepspeeds(debug, words):
    live = debug([f"line:{line('update')}"], REPLICATED, args=words)
    live.resume()
    parts = ("weight", "grad", "master", "exp_avg")
    peeked = {(weight.name, part): live.peek(weight.name, part) for _, weight in live.weights() for part in parts}
    for key, expected in live.eval("truth()")[0].items():
        assert expected.any()
        np.testing.assert_array_equal(peeked[key], expected, str(key))


@pytest.mark.parametrize("words", [["0"], ["0", "bf16"]])
def test_the_optimizers_state_is_found_at_stage_0(debug, words):
    live = debug(["step:1"], REPLICATED, args=words)
    states = "[state['exp_avg'].reshape(-1) for state in engine.basic_optimizer.state.values()]"
    peeked = [live.peek(weight.name, "exp_avg").ravel() for _, weight in live.weights()]
    np.testing.assert_array_equal(np.concatenate(peeked), np.concatenate(live.eval(states)[0]))


def test_looking_at_a_paused_frame_does_not_keep_its_values_alive(debug):
    text = """
import gc, weakref
gc.disable()
def inner():
    value = set()
    breakpoint()
    return weakref.ref(value)
print(inner()())
"""
    live = debug([], text)
    assert "value" in live.locals() and live.where()
    assert [line.text for line in live.finish().run.output] == ["None"]


@pytest.mark.parametrize("body", ["count += 1", "pass"])
def test_a_loop_with_no_events_pauses_even_on_the_way_to_the_finish(debug, body):
    live = debug([], f"count = 0\nbreakpoint()\nwhile True: {body}")
    live.release("finish")
    live.supervisor.pause()
    live.supervisor.wait()
    assert [(position.state, position.reason) for position in live.where()] == [("paused", "on request")] * 2
    assert live.eval("globals().get('count')") == live.eval("globals().get('count')")

"""Memory that nothing wrote and resumes that restore nothing, on real ranks.

A line that ends in `#!` is only in the faulty program, and one in `#+` only in the mended one. `#@` marks the site.
"""

import textwrap
from typing import NamedTuple

import pytest

from tests.support.builder import advice, places
from tests.support.zero_program import alarms, assert_clean

PRELUDE = """
import copy, torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import *
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (2,))
x = torch.linspace(-1, 1, 64).view(4, 16)
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(16, 32), nn.Linear(32, 6)
    def forward(self, x):
        return self.head(self.body(x).tanh())  # the use

def on_meta(kind=Net):
    with torch.device("meta"):
        return kind()

def reset(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()

def shard(model):
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)

def train(model, optimizer=None, x=x, steps=2):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(x).float().pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def train_with_deepspeed(model, stage, dtype=torch.float32):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    config["bf16"] = {"enabled": dtype is torch.bfloat16}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]
    engine.backward(engine(x.to(dtype)).float().sum())
    engine.step()

def trained():
    model = shard(Net())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train(model, optimizer)
    return model, optimizer
"""
HEAD = ("head.weight", "head.bias")
ALL = ("body.weight", "body.bias", *HEAD)


class Fault(NamedTuple):
    names: tuple
    says: str
    code: str
    ranks: tuple = (0, 1)
    severity: str = "error"


FAULTS = {
    "a non-persistent buffer": Fault(("rates",), "in no state dict", """
        class Rotary(Net):
            def __init__(self):
                super().__init__()
                self.register_buffer("rates", 0.8 ** torch.arange(16.0), persistent=False)
            def forward(self, x):
                return super().forward(x + self.rates[None].double().cos().float())
        model = shard(on_meta(Rotary))
        model.to_empty(device="cpu")  #@
        state = Rotary().state_dict() if rank == 0 else {}
        set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
        model.rates.copy_(0.8 ** torch.arange(16.0))  #+
        train(model)
    """),
    "a bare parameter and a mask under DDP": Fault(("gain", "mask"), "nothing put values", """
        class Masked(Net):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(()))
                self.register_buffer("mask", torch.arange(16) > 7)
            def forward(self, x):
                return super().forward(x.masked_fill(self.mask, 0)) * self.gain
        model = on_meta(Masked).to_empty(device="cpu")  #@
        reset(model)
        model.gain.data.fill_(1); model.mask.numpy()[:] = False  #+
        train(DistributedDataParallel(model))
    """),
    "batch statistics": Fault(("1.running_mean", "1.running_var"), "nothing put values", """
        model = on_meta(lambda: nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)))
        model.to_empty(device="cpu")  #@
        for weight in model.parameters():
            nn.init.normal_(weight)
        model[1].running_mean.zero_(); model[1].running_var.fill_(1)  #+
        train(DistributedDataParallel(model))
    """),
    "skip_init": Fault(("head.bias",), "nothing put values", """
        model = Net()
        model.head = nn.utils.skip_init(nn.Linear, 32, 6)  #@
        nn.init.normal_(model.head.weight)
        torch._foreach_zero_([model.head.bias.detach()])  #+
        with torch.inference_mode():
            model.half()(x.half())
    """),
    "renamed keys": Fault(ALL, "left the key `module.body.", """
        model = on_meta().to_empty(device="cpu")  #@
        state = {f"module.{key}": value for key, value in Net().state_dict().items()}
        state = {key.removeprefix("module."): value for key, value in state.items()}  #+
        model.load_state_dict(state, strict=False)
        train(shard(model))
    """),
    "keys that set_model_state_dict lacks": Fault(HEAD, "`set_model_state_dict` found no key", """
        model = shard(on_meta()).to_empty(device="cpu")  #@
        state = {f"body.{key}": value for key, value in Net().body.state_dict().items()}
        set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, strict=False))
        model.head.reset_parameters()  #+
        train(model)
    """),
    "keys that dcp.load lacks": Fault(HEAD, "`dcp.load` found no key", """
        dcp.save({f"body.{key}": value for key, value in Net().body.state_dict().items()}, checkpoint_id="saved")
        model = shard(on_meta()).to_empty(device="cpu")  #@
        state = model.state_dict()
        dcp.load(state, checkpoint_id="saved", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        model.load_state_dict(state)
        model.head.reset_parameters()  #+
        train(model)
    """),
    "a load on rank 0 only": Fault(ALL, "rank 1 loaded nothing", """
        model = on_meta().to_empty(device="cpu")  #@
        state = Net().state_dict() if rank == 0 else {}
        if rank == 0: model.load_state_dict(state)  #!
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state, options=options)  #+
        train(shard(model))
    """, ranks=(1,)),
    "a broken tie": Fault(("2.weight",), "model[2].weight = model[0].weight", """
        model = on_meta(lambda: nn.Sequential(nn.Embedding(8, 4), nn.Tanh(), nn.Linear(4, 8, bias=False)))
        model[2].weight = model[0].weight
        model.to_empty(device="cpu")  #@
        model[2].weight = model[0].weight  #+
        model[0].reset_parameters()
        train(DistributedDataParallel(model), x=torch.arange(4))
    """),
    "an init of a gathered copy": Fault(("head.weight",), "`full_tensor()` gives a copy", """
        model = parallelize_module(on_meta(), mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()})
        model.to_empty(device="cpu")  #@
        for weight in (*model.body.parameters(), model.head.bias):
            weight.detach().to_local().fill_(0.1)
        nn.init.ones_(model.head.weight.detach().full_tensor())  #!
        nn.init.ones_(model.head.weight)  #+
        train(model)
    """),
    "new rows of an embedding": Fault(("weight",), "a part of weight", """
        model = nn.utils.skip_init(nn.Embedding, 10, 8)  #@
        model.weight.data[:8] = 1
        model.weight.data[8] = 0  #+
        train(DistributedDataParallel(model), x=torch.tensor([1, 8]))
    """, severity="warning"),
    "a use outside any call": Fault(("gain",), "nothing put values", """
        model = on_meta()
        model.gain = nn.Parameter(torch.ones(6, device="meta"))
        reset(model.to_empty(device="cpu"))  #@
        nn.init.ones_(model.gain)  #+
        net = DistributedDataParallel(Net())
        train(lambda x: net(x) * model.gain, torch.optim.SGD([model.gain, *net.parameters()], lr=0.1))
    """),
    "a buffer that only the loss reads": Fault(("scales",), "in no state dict", """
        model = on_meta()
        model.register_buffer("scales", torch.ones(8, device="meta"), persistent=False)
        reset(shard(model).to_empty(device="cpu"))  #@
        model.scales.data[:] = 1  #+
        train(lambda x: model(x) * model.scales.double()[:6], torch.optim.SGD(model.parameters(), lr=0.1))
    """),
    "skip_init under zero.Init": Fault(HEAD, "nothing put values", """
        import deepspeed
        settings = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
        with deepspeed.zero.Init(config_dict_or_path=settings):
            model = Net()
            model.head = nn.utils.skip_init(nn.Linear, 32, 6)  #@
        with deepspeed.zero.GatheredParameters(list(model.head.parameters()), modifier_rank=0):  #+
            model.head.reset_parameters()  #+
        train_with_deepspeed(model, 3)
    """),
    "indices": Fault(("positions",), "in no state dict", """
        class Placed(nn.Embedding):
            def forward(self, x):
                return super().forward(self.positions) + x
        model = on_meta(lambda: Placed(4, 16))
        model.register_buffer("positions", torch.arange(4, device="meta"), persistent=False)
        reset(model.to_empty(device="cpu"))  #@
        model.positions = torch.arange(4)  #+
        train(DistributedDataParallel(model))
    """),
    "a compiled model": Fault(("shift",), "nothing put values", """
        class Shifted(Net):
            def forward(self, x):
                return super().forward(x + self.shift)
        model = on_meta(Shifted)
        model.register_buffer("shift", torch.ones(16, device="meta"))
        reset(model.to_empty(device="cpu"))  #@
        model.shift.fill_(1)  #+
        def opaque(graph, inputs):  # as a compiler's kernels are
            def run(*inputs):
                with torch.utils._python_dispatch._disable_current_modes():
                    return graph(*inputs)
            return run
        torch.compile(model, backend=opaque, fullgraph=True)(x)
    """),
    "from_pretrained": Fault(("gain",), "in the model's `_init_weights`", """
        from transformers import GPT2Config, GPT2Model
        class Scaled(GPT2Model):
            def __init__(self, config):
                super().__init__(config)
                self.gain = nn.Parameter(torch.ones(8))
                self.post_init()
            def _init_weights(self, module):
                super()._init_weights(module)
                if module is self and hasattr(self, "gain"): nn.init.ones_(self.gain)  #+
            def forward(self, tokens):
                return super().forward(tokens).last_hidden_state * self.gain
        if rank == 0:
            GPT2Model(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)).save_pretrained("gpt")
        dist.barrier()
        Scaled.from_pretrained("gpt")(torch.tensor([[1, 2]]))  #@
    """),
    **{
        f"FSDP1 with use_orig_params={original}": Fault(("head.bias",), "nothing put values", f"""
            def fill(module):
                module.to_empty(device="cpu", recurse=False)  #@
                if isinstance(module, nn.Linear):
                    nn.init.normal_(module.weight)
                    if module.out_features == 32: nn.init.zeros_(module.bias)  #!
                    nn.init.zeros_(module.bias)  #+
            train(FullyShardedDataParallel(
                on_meta(), param_init_fn=fill, device_id=torch.device("cpu"), use_orig_params={original}))
        """)
        for original in (False, True)
    },
    **{
        f"ZeRO stage {stage}": Fault(HEAD, "nothing put values", f"""
            import deepspeed
            model = on_meta().to_empty(device="cpu")  #@
            if rank == 0:
                model.body.reset_parameters()
                model.head.reset_parameters()  #+
            train_with_deepspeed(model, {stage}, torch.bfloat16)
        """)
        for stage in (2, 3)
    },
    "a resume into an empty state": Fault(ALL, "had no state yet", """
        model, optimizer = trained()
        dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id="saved")  #!
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="saved")  #+
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        state = {"optimizer": optimizer.state_dict()}  #!
        state = {"optimizer": get_optimizer_state_dict(model, optimizer)}  #+
        dcp.load(state, checkpoint_id="saved")  #@
        optimizer.load_state_dict(state["optimizer"])  #!
        set_optimizer_state_dict(model, optimizer, state["optimizer"])  #+
        train(model, optimizer)
    """),
    "a copy that is not put back": Fault(ALL, "nothing put them back", """
        model, optimizer = trained()
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="saved")
        optimizer, options = torch.optim.Adam(model.parameters(), lr=0.01), StateDictOptions(full_state_dict=True)
        state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
        dcp.load(state, checkpoint_id="saved")  #@
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)  #+
        train(model, optimizer)
    """),
    "a rate that is not put back": Fault(ALL, "numbers reach the optimizer only", """
        model, optimizer = trained()
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="saved")
        optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
        state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
        dcp.load(state, checkpoint_id="saved")  #@
        set_optimizer_state_dict(model, optimizer, state["optimizer"])  #+
        train(model, optimizer)
    """, severity="warning"),
}  # fmt: skip


CORRECT = """
    # Written on rank 0 only, and broadcast.
    def broadcast(model):
        for weight in model.parameters():
            dist.broadcast(weight.data, 0)
        return shard(model)
    for wrap in (DistributedDataParallel, broadcast):
        model = on_meta().to_empty(device="cpu")
        if rank == 0:
            model.load_state_dict(Net().state_dict())
        train(wrap(model), steps=1)

    # A module that never runs, rows that are never looked up, a cache, and a buffer that only tells the device.
    class Sparing(Net):
        def __init__(self):
            super().__init__()
            self.spare, self.table = nn.Linear(4, 4), nn.Embedding(16, 16)
            self.register_buffer("cache", torch.zeros(8, 16), persistent=False)
            self.register_buffer("anchor", torch.zeros(16), persistent=False)
        def forward(self, x):
            self.cache[:4] = x
            x = self.cache.clone()[:4] + self.table(torch.arange(4))
            return super().forward(x + torch.zeros_like(self.anchor).type_as(self.anchor))
    for wrap in (shard, lambda model: DistributedDataParallel(model, find_unused_parameters=True)):
        model = on_meta(Sparing).to_empty(device="cpu")
        reset(model.body), reset(model.head), nn.init.normal_(model.table.weight[:4])
        train(wrap(model), steps=5)
    torch.save([copy.deepcopy(model).anchor, model.anchor.detach()], f"saved{rank}.pt")
    assert type(torch.load(f"saved{rank}.pt")[1]) is torch.Tensor
    dcp.save(model.state_dict(), checkpoint_id="whole")

    # A whole resume, and then the rate that the program began with.
    model, optimizer = trained()
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="saved")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id="saved")
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    optimizer.param_groups[0]["lr"] = 0.5
    train(model, optimizer)

    # A dict that shares the optimizer's tensors, with the same settings, need not be put back.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    dcp.load({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="saved")
    train(model, optimizer)
"""


def program(*codes, without="#+"):
    lines = [line for code in codes for line in textwrap.dedent(code).splitlines()]
    return PRELUDE + "\n".join(line for line in lines if not line.endswith(without))


def assert_capture_held(ran):
    assert not [text for text in ran.trace.verdict.unseen if "zeroscope itself" in text]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found(run_program, name):
    fault = FAULTS[name]
    ran = run_program(program(fault.code))
    report = ran.trace.report("text") + ran.output[-2000:]
    assert [finding.kind for finding in alarms(ran)] == ["uninitialized"], report
    found = alarms(ran)[0]
    assert (set(found.parameters), found.ranks, found.severity) == (set(fault.names), fault.ranks, fault.severity)
    assert found.site.line == ran.line("#@") and fault.says in found.why + advice(found), report
    assert_capture_held(ran)


def test_every_fault_is_clean_once_mended(run_program):
    ran = run_program(program(*(fault.code for fault in FAULTS.values()), without="#!"))
    assert_clean(ran)
    assert_capture_held(ran)


def test_memory_that_is_written_elsewhere_or_never_read_is_no_fault(run_program):
    ran = run_program(program(CORRECT))
    assert_clean(ran)
    assert_capture_held(ran)
    assert any("unwritten memory in" in text and "`anchor`" in text for text in ran.trace.verdict.unseen)


def test_the_load_and_the_first_use_are_places(run_program):
    ran = run_program(program(FAULTS["renamed keys"].code))
    assert places(alarms(ran)[0]) == {"not loaded": ran.line("strict=False"), "first used": ran.line("# the use")}


def test_marking_is_told_draws_no_random_number_and_leaves_no_patch_on_calls(run_program):
    code = """
        call, model, seed = nn.Module._call_impl, on_meta(), torch.get_rng_state()
        model.to_empty(device="cpu")
        assert torch.equal(seed, torch.get_rng_state())
        reset(model)
        train(shard(model))
        assert nn.Module._call_impl is call
    """
    ran = run_program(program(code))
    assert_clean(ran)
    assert any("memory from `to_empty` with a marker" in remark for remark in ran.trace.run.about.remarks)


def test_a_large_model_on_the_host_is_checked_without_touching_its_pages(run_program):
    code = """
        import psutil
        before = psutil.Process().memory_info().rss
        model = on_meta(lambda: nn.Linear(1 << 14, 20_000, bias=False)).to_empty(device="cpu")
        assert psutil.Process().memory_info().rss - before < model.weight.nbytes / 4
        model(torch.ones(1 << 14))
    """
    ran = run_program(program(code))
    assert [(finding.parameters, finding.severity) for finding in ran.trace.findings] == [(("weight",), "error")], (
        ran.output
    )

"""FSDP2, tensor parallelism and DDP, with the marks of `misuses`."""

import textwrap

import pytest

from tests.support.advice import follow_advice
from tests.support.misuses import Misuse
from tests.support.zero_program import alarms, assert_clean

PRELUDE = """
import dataclasses, io, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (world,))
x = torch.randn(4, 16, generator=torch.Generator().manual_seed(rank))
same = torch.ones(4, 16)
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self, classes=6):
        super().__init__()
        self.norm, self.body = nn.Linear(16, 16), nn.Linear(16, 32)
        self.head = nn.Linear(32, classes)
    def forward(self, x):
        return self.head(self.body(self.norm(x)).tanh())

def shard(model):
    for child in model.children():
        fully_shard(child, mesh=mesh)
    return fully_shard(model, mesh=mesh)

def train(model, x=x, optimizer=None, steps=3, lr=0.1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(steps):
        model(x).pow(2).mean().backward()
        optimizer.step()  # the step
        optimizer.zero_grad()
"""

FAULTS = {
    "use outside the unit": Misuse("unguarded-read", "head.weight", "full_tensor()", """
        model = shard(Net())
        train(model)
        torch.ones(32) @ model.head.weight.t()  #!
        torch.ones(32) @ model.head.weight.full_tensor().t()  #+
    """),
    "forward called directly": Misuse("unguarded-read", "norm.weight", "model(x)", """
        class Direct(Net):
            def forward(self, x):
                return self.norm(x)  #!
                return self.norm(x)  #+
        model = fully_shard(Direct(), mesh=mesh)
        model.forward(x)  #-
        model(x)  #+
    """),
    "optimizer before sharding": Misuse("replaced-parameter", "head.weight", "after the last call of `fully_shard`", """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  #-
        fully_shard(model, mesh=mesh)  #!
        fully_shard(model, mesh=mesh)  #+
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  #+
        train(model, optimizer=optimizer)
    """),
    "no root unit": Misuse("not-sharded", "head.weight", "on the whole model", """
        model = Net()
        fully_shard(model.body, mesh=mesh)  #!
        shard(model)  #+
        train(model)
    """, severity="warning"),
    "view of a freed unit": Misuse("stale-alias", "body.weight", "at each use", """
        model, kept = Net(), []
        model.body.register_forward_hook(lambda module, *_: kept.append(module.weight.detach()))  #-
        model.body.register_forward_hook(lambda module, *_: kept.append(module.weight.detach().clone()))  #+
        shard(model)(x)
        kept[0].clone()  #!
        kept[0].clone()  #+
    """),
    "write into a gathered unit": Misuse("lost-write", "body.weight", "after the step", """
        model = shard(Net())
        def clamp(module, *_):
            module.weight.data.clamp_(-0.1, 0.1)  #!
            module.weight.data.clamp_(-0.1, 0.1)  #+
        model.body.register_forward_pre_hook(clamp)  #-
        train(model)
        clamp(model.body)  #+
    """),
    "shards saved by one rank": Misuse("empty-save", "head.weight", "get_model_state_dict", """
        model = shard(Net())
        weights = model.state_dict()  #-
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  #+
        torch.save(model.state_dict(), f"shard{rank}.pt")
        if rank == 0:
            torch.save(weights, io.BytesIO())  #!
            torch.save(weights, io.BytesIO())  #+
    """),
    "missing column plan": Misuse("layout-mismatch", "head.weight", '"body": ColwiseParallel()', """
        class Outer(Net):
            def forward(self, x):
                return self.head(self.body(x))  #!
                return self.head(self.body(x))  #+
        plan = {"bdy": ColwiseParallel(), "head": RowwiseParallel()}  #-
        plan = {"body": ColwiseParallel(), "head": RowwiseParallel()}  #+
        train(parallelize_module(Outer(), mesh, plan), same)
    """),
    "missing row plan": Misuse("layout-mismatch", "body.weight", "Shard `head` by rows", """
        class Outer(Net):
            def forward(self, x):
                return self.head(self.body(x))  #!
                return self.head(self.body(x))  #+
        plan = {"body": ColwiseParallel()}
        plan["head"] = RowwiseParallel()  #+
        train(parallelize_module(Outer(), mesh, plan), same)
    """),
    "reshape to all heads": Misuse("layout-mismatch", "body.weight", "number of heads", """
        class Heads(Net):
            def forward(self, x):
                heads = self.body(x).view(4, 4, 8)  #!
                heads = self.body(x).view(4, 4 // world, 8)  #+
                return self.head(heads.flatten(1))
        train(parallelize_module(Heads(), mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()}), same)
    """),
    "sliced by hand": Misuse("layout-mismatch", "head.weight", "Shard `body` by columns", """
        class Sliced(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(16, 32)  #-
                self.body = nn.Linear(16, 32 // world)  #+
                self.head = nn.Linear(32 // world, 6)
            def forward(self, x):
                return self.head(self.body(x))  #!
                return self.head(self.body(x))  #+
        dist.all_reduce(Sliced()(same).detach())
    """),
    "sharded weight used directly": Misuse("layout-mismatch", "head.weight", "Call the module", """
        model = parallelize_module(Net(), mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()})
        F.linear(model.body(same), model.head.weight)  #!
        model.head(model.body(same))  #+
    """),
    "seeds that differ in a group": Misuse("replica-mismatch", "norm.weight", "same seed", """
        torch.manual_seed(rank)  #-
        model = parallelize_module(Net(), mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()})  #!
        model = parallelize_module(Net(), mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()})  #+
        train(model, same)
    """),
    "shapes that differ": Misuse("replica-mismatch", "head.weight", "same model on every rank", """
        model = Net()
        model.head = nn.Linear(32, 3 + rank)  #!
        train(DistributedDataParallel(model))
    """, ranks=3),
    "around the wrapper": Misuse("replica-mismatch", "head.weight", "Call the wrapper", """
        ddp = DistributedDataParallel(Net())
        ddp.module(x).sum().backward()  #!
        ddp(x).sum().backward()  #+
        torch.optim.SGD(ddp.parameters(), lr=0.1).step()
    """),
    "layer swapped under DDP": Misuse("replaced-parameter", "head.weight", "before wrapping", """
        model = Net()
        model.head = nn.Linear(32, 3)  #+
        ddp = DistributedDataParallel(model)
        model.head = nn.Linear(32, 3)  #!
        train(ddp, steps=1)
    """),
}  # fmt: skip
EDITED = {
    "around the wrapper", "forward called directly", "optimizer before sharding", "shards saved by one rank",
    "use outside the unit",
}  # fmt: skip
"""The faults whose advice is an edit of the source."""


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found_and_its_advice_mends_it(run_program, name):
    case = FAULTS[name]
    ran = run_program(PRELUDE + case.wrong, ranks=case.ranks)
    report = ran.trace.report("text") + ran.output[-1500:]
    assert alarms(ran), report
    finding = alarms(ran)[0]
    assert (finding.kind, finding.severity, finding.site.line) == (case.kind, case.severity, ran.line("#!")), report
    assert case.weight in finding.parameters, report
    follow_advice(run_program, ran, case.advice, name in EDITED, ranks=case.ranks)
    assert "crash" not in [other.kind for other in alarms(ran)], report
    assert_clean(run_program(PRELUDE + case.right, ranks=case.ranks))


def run(run_program, code, **options):
    return run_program(PRELUDE + textwrap.dedent(code), **options)


def test_replicas_that_drift_are_found_at_the_step(run_program):
    ran = run(run_program, "train(DistributedDataParallel(Net()), lr=0.1 + rank / 10)")
    (finding,) = alarms(ran)
    assert (finding.kind, finding.site.line) == ("replica-mismatch", ran.line("# the step"))


def test_uneven_batches_under_ddp_diverge_unless_joined(run_program):
    ran = run(run_program, "train(DistributedDataParallel(Net()), steps=3 + rank)")
    assert [finding.kind for finding in alarms(ran)] == ["rank-divergence"], ran.trace.report("text")
    assert "same number of batches" in alarms(ran)[0].advice[0].text
    joined = run(run_program, "ddp = DistributedDataParallel(Net())\nwith ddp.join():\n    train(ddp, steps=3 + rank)")
    assert_clean(joined)
    assert any("Join" in sentence for sentence in joined.trace.verdict.unseen)


def test_a_two_dimensional_mesh_shows_placements_and_local_shapes(run_program):
    code = """
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = parallelize_module(Net(), grid["tp"], {"body": ColwiseParallel(), "head": RowwiseParallel()})
        train(fully_shard(model, mesh=grid["dp"]), same)
    """
    ran = run(run_program, code, ranks=4)
    assert_clean(ran)
    catalog = ran.trace.run.catalog
    number = [weight.name for weight in catalog.parameters].index("head.weight")
    assert (catalog.parameters[number].placement, catalog.parameters[number].shards) == (
        "dp: Shard(0), tp: Shard(1)",
        4,
    )
    assert {shard.shape for rank in ran.trace.run.ranks for shard in rank.shards if shard.parameter == number} == {
        (3, 16)
    }


def test_a_plan_entry_that_never_matches_is_a_warning(run_program):
    ran = run(run_program, 'parallelize_module(Net(), mesh, {"attention": ColwiseParallel()})(same)')
    assert [(finding.kind, finding.severity) for finding in alarms(ran)] == [("layout-mismatch", "warning")]


def test_a_plain_shape_error_is_no_layout_mismatch(run_program):
    ran = run(run_program, "DistributedDataParallel(Net())(torch.ones(4, 32))")
    assert [finding.kind for finding in alarms(ran)] == ["crash"]


OPAQUE = {
    "compiled": """
        model = Net()
        model.body = torch.compile(model.body, backend="aot_eager")
        train(DistributedDataParallel(model))
        train(torch.compile(shard(Net()), backend="eager"))
    """,
    "compiled regions": """
        import deepspeed
        model, zero = Net(), {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_batch_size": 8, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
        engine.compile(backend="eager")
        for _ in range(3):
            engine.backward(engine(x).sum())
            engine.step()
    """,
    "pipeline": """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        stage = PipelineStage(nn.Linear(16, 16), rank, world, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
        schedule.step(same) if rank == 0 else schedule.step(target=same)
    """,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_what_cannot_be_seen_runs_unharmed_and_is_named(run_program, name):
    ran = run(run_program, OPAQUE[name])
    assert_clean(ran)
    assert any(name in sentence for sentence in ran.trace.verdict.unseen), ran.trace.verdict.unseen

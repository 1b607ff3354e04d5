"""Gradients, updates and replicas under FSDP2 and DDP, each fault beside its mended form."""

import textwrap
from typing import NamedTuple

import pytest

from tests.integration.analysis.test_layouts import PRELUDE
from tests.support.zero_program import alarms, assert_clean


class Case(NamedTuple):
    code: str
    """A line that ends in `# wrong` is left out of the mended program, and one in `# right` out of the faulty one."""
    kind: str
    at: str
    why: str = ""
    ranks: int = 2


CASES = {
    "optimizer of temporaries": Case(
        """
        model = Net()
        fully_shard(model.body, mesh=mesh), fully_shard(model, mesh=mesh)
        with torch.no_grad():
            model(x)
        model.reshard()  # right
        train(model)
        """,
        "never-trained",
        "# the step",
        "temporary",
    ),
    "unfrozen after the optimizer": Case(
        """
        model = shard(Net())
        model.body.requires_grad_(False)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        train(model, optimizer=optimizer)
        model.body.requires_grad_(True)
        optimizer.add_param_group({"params": list(model.body.parameters())})  # right
        train(model, optimizer=optimizer)
        """,
        "never-trained",
        "# the step",
        "frozen",
    ),
    "optimizer of another model": Case(
        """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model = Net()  # wrong
        train(DistributedDataParallel(model), optimizer=optimizer)
        """,
        "never-trained",
        "# the step",
        "other tensors",
    ),
    "cleared before the step": Case(
        """
        model = shard(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(x).sum().backward()
            optimizer.zero_grad()  # wrong
            optimizer.step()  # late
        """,
        "never-trained",
        "# late",
        "cleared",
    ),
    "norm of a piece": Case(
        """
        model = shard(Net())
        model(x).sum().backward()
        total = sum(p.grad.norm().item() ** 2 for p in model.parameters())  # wrong
        total = sum(p.grad.norm().full_tensor().item() ** 2 for p in model.parameters())  # right
        print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        """,
        "wrong-gradient",
        "total =",
        "own shard",
    ),
    "pieces that are not added up": Case(
        """
        model = shard(Net())
        model(x).sum().backward()
        squares = [p.grad.pow(2).sum() for p in model.parameters()]
        total = torch.tensor(sum(float(square) for square in squares))
        dist.all_reduce(total)  # right
        """,
        "wrong-gradient",
        "total =",
    ),
    "unfrozen after DDP": Case(
        """
        model = Net()
        model.body.requires_grad_(False)  # wrong
        ddp = DistributedDataParallel(model)
        model.body.requires_grad_(True)
        train(ddp)
        """,
        "replica-mismatch",
        "# the step",
        "frozen",
    ),
    "local steps that are never averaged": Case(
        """
        ddp = DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
        with ddp.no_sync():
            for _ in range(3):
                ddp(x + rank).square().sum().backward()
                optimizer.step()  # alone
        for weight in ddp.parameters():
            dist.all_reduce(weight.data)  # right
            weight.data /= 2
        """,
        "replica-mismatch",
        "# alone",
        "averaged",
    ),
    "a head outside DDP": Case(
        """
        ddp, head = DistributedDataParallel(Net()), nn.Linear(6, 1)
        head = DistributedDataParallel(head)  # right
        train(lambda x: head(ddp(x)), optimizer=torch.optim.SGD([*ddp.parameters(), *head.parameters()], lr=0.1))
        """,
        "replica-mismatch",
        "# the step",
        "outside",
    ),
    "hybrid replicas with their own seeds": Case(
        """
        torch.manual_seed(rank)  # wrong
        train(fully_shard(Net(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))))
        """,
        "replica-mismatch",
        "train(fully_shard",
        "broadcasts nothing",
        ranks=4,
    ),
    "clipping the pieces of FSDP1": Case(
        """
        model = torch.distributed.fsdp.FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))
        model(x).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # wrong
        norm = model.clip_grad_norm_(0.1)  # right
        """,
        "wrong-gradient",
        "norm = ",
        "own shard",
    ),
    "FSDP1 replicas with their own seeds": Case(
        """
        from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp, ShardingStrategy
        torch.manual_seed(rank)  # wrong
        train(Fsdp(Net(), device_id=torch.device("cpu"), sharding_strategy=ShardingStrategy.NO_SHARD))
        """,
        "replica-mismatch",
        "train(Fsdp",
        "broadcasts nothing",
    ),
    "a layer that the loss does not use": Case(
        """
        model = Net()
        model.pooler = nn.Linear(2, 2)
        model.pooler.requires_grad_(False)  # right
        train(DistributedDataParallel(model))
        """,
        "wrong-gradient",
        "mean().backward()",
        "waits for",
    ),
    "a tie that to_empty undoes": Case(
        """
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
            model[1].weight = model[0].weight
        model.to_empty(device="cpu")
        model[1].weight = model[0].weight  # right
        [layer.reset_parameters() for layer in model]
        train(fully_shard(model, mesh=mesh))
        """,
        "replaced-parameter",
        "model.to_empty",
        "two weights",
    ),
    **{
        f"a load on one rank before {name}": Case(
            f"""
            stored, model = Net().state_dict(), Net()
            if rank == 0:
                model.load_state_dict(stored)
            model.load_state_dict(stored)  # right
            train({wrapping})
            """,
            "replica-mismatch",
            "    model.load_state_dict",
            "its own copy",
        )
        for name, wrapping in {
            "FSDP2": "shard(model)",
            "FSDP1": "torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'))",
        }.items()
    },
    "a plain checkpoint into shards": Case(
        """
        from torch.distributed.checkpoint.state_dict import set_model_state_dict
        weights, model = Net().state_dict(), shard(Net())
        model.load_state_dict(weights)  # wrong
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))  # right
        """,
        "layout-mismatch",
        "model.load_state_dict",
    ),
    "clipping plain and sharded gradients at once": Case(
        """
        model = parallelize_module(Net(), mesh, {"body": ColwiseParallel(), "head": RowwiseParallel()})
        model(same).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # wrong
        norms = [p.grad.norm() for p in model.parameters() if p.grad is not None]  # right
        total = torch.stack([n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]).norm()  # right
        [torch.nn.utils.clip_grads_with_norm_(p, 1.0, total) for p in model.parameters()]  # right
        """,
        "layout-mismatch",
        "clip_grad_norm_",
    ),
    "a norm between the layers of a plan": Case(
        """
        model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(16), nn.Linear(32, 4))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        for p in model[1].parameters():  # right
            p.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))  # right
        train(model, same)
        """,
        "replica-mismatch",
        "parallelize_module(model",
        "started equal",
    ),
    "a teacher that stays gathered": Case(
        """
        student, teacher = shard(Net()), fully_shard(Net(), mesh=mesh)
        pairs = list(zip(teacher.parameters(), student.parameters()))
        for _ in range(3):
            with torch.no_grad():
                teacher(x)
                teacher.reshard()  # right
                [slow.lerp_(fast, 0.5) for slow, fast in pairs]
            train(student, steps=1)
        """,
        "stale-alias",
        "teacher(x)",
        "stays gathered",
    ),
    **{
        f"one rank's optimizer state under {name}": Case(
            f"""
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
            model = {wrapping}
            optimizer = torch.optim.Adam(model.parameters())
            train(model, optimizer=optimizer)
            torch.save(optimizer.state_dict(), f"rank{{rank}}.pt")
            state = optimizer.state_dict()
            options = StateDictOptions(full_state_dict=True)
            state = get_optimizer_state_dict(model, optimizer, options=options)  # right
            if rank == 0:
                torch.save({{"optimizer": state}}, "one.pt")
            """,
            "empty-save",
            "one.pt",
            "its own shards",
        )
        for name, wrapping in {
            "FSDP2": "shard(Net())",
            "FSDP1": "torch.distributed.fsdp.FullyShardedDataParallel(Net(), device_id=torch.device('cpu'))",
        }.items()
    },
    "one unit": Case(
        """
        model = nn.Sequential(nn.Linear(16, 200), *(nn.Linear(200, 200) for _ in range(4)))
        [fully_shard(block, mesh=mesh) for block in model]  # right
        train(fully_shard(model, mesh=mesh))
        """,
        "not-sharded",
        "train(fully_shard",
        "one unit",
    ),
}
CORRECT = {
    "a learning rate of 0": "train(shard(Net()), lr=0.0)",
    "an unused expert with an optimizer of its own": """
        model = Net()
        model.spare = nn.Linear(2, 2)
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.head, model.spare)]
        for _ in range(2):
            ddp(x).sum().backward()
            [optimizer.step() for optimizer in optimizers]
    """,
    "two losses that reach DDP's weights between them": """
        class Two(Net):
            def forward(self, x):
                return self.norm(x), self.head(self.body(x))
        ddp = DistributedDataParallel(Two())
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            [output.sum().backward() for output in ddp(x)]
            optimizer.step()
    """,
    "seeds that differ, with one shard of each": "torch.manual_seed(rank); train(shard(Net()))",
    "a load on one rank that is then broadcast": """
        stored, model = Net().state_dict(), Net()
        if rank == 0:
            model.load_state_dict(stored)
        for p in model.parameters():
            dist.broadcast(p.data, 0)
        train(torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu")))
    """,
    "a load on one rank that is sent on after sharding": """
        from torch.distributed.checkpoint.state_dict import set_model_state_dict
        stored, model = Net().state_dict(), Net()
        if rank == 0:
            model.load_state_dict(stored)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(shard(model), stored if rank == 0 else {}, options=options)
        train(model)
    """,
    "a closure": """
        ddp = DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            optimizer.step(lambda: ddp(x).sum().backward())
    """,
    "a new optimizer after unfreezing": """
        model = shard(Net())
        model.body.requires_grad_(False)
        train(model, optimizer=torch.optim.SGD(model.head.parameters(), lr=0.1))
        model.body.requires_grad_(True)
        train(model)
    """,
    "master copies by hand": """
        ddp = DistributedDataParallel(Net())
        masters = [p.detach().clone().requires_grad_() for p in ddp.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.1)
        for _ in range(2):
            ddp(x).sum().backward()
            for master, p in zip(masters, ddp.parameters()):
                master.grad = p.grad
            optimizer.step()
            for master, p in zip(masters, ddp.parameters()):
                p.data.copy_(master)
    """,
}


def without(code, mark):
    return PRELUDE + "\n".join(line for line in textwrap.dedent(code).splitlines() if not line.endswith(mark))


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_its_mended_form_is_clean(run_program, name):
    case = CASES[name]
    ran = run_program(without(case.code, "# right"), case.ranks)
    report = ran.trace.report("text")
    assert [(finding.kind, finding.site.line) for finding in alarms(ran)] == [(case.kind, ran.line(case.at))], report
    assert case.why in alarms(ran)[0].why and "itself failed" not in report
    assert_clean(run_program(without(case.code, "# wrong"), case.ranks))


@pytest.mark.parametrize("name", CORRECT)
def test_correct_training_is_clean(run_program, name):
    ran = run_program(PRELUDE + textwrap.dedent(CORRECT[name]))
    assert_clean(ran)
    assert "itself failed" not in ran.trace.report("text")


def test_zero3_over_one_rank_is_meant_where_all_ranks_are_one_tensor_parallel_group(run_program):
    source = """
import deepspeed, torch
specs = [dict(patterns=[rf".*{at}\\\\.weight$"], partition_type=cut) for at, cut in enumerate(("column", "row"))]
parallel = dict(autotp_size=2, partition_config=dict(use_default_specs=False, layer_specs=specs))
config = dict(train_micro_batch_size_per_gpu=4, zero_optimization=dict(stage=3), tensor_parallel=parallel)
deepspeed.init_distributed()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(16, 32, False), torch.nn.Linear(32, 16, False)))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
engine.backward(engine(torch.ones(4, 16)).square().mean())
engine.step()
"""
    ran = run_program(source)
    assert_clean(ran)
    assert {weight.shards for weight in ran.trace.run.catalog.parameters if weight.system == "zero3"} == {1}

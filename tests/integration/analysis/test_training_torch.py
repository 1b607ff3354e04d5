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
        "piece",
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
        "piece",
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
    assert [(one.kind, one.site.line) for one in alarms(ran)] == [(case.kind, ran.line(case.at))], report
    assert case.why in alarms(ran)[0].why and "itself failed" not in report
    assert_clean(run_program(without(case.code, "# wrong"), case.ranks))


@pytest.mark.parametrize("name", CORRECT)
def test_correct_training_is_clean(run_program, name):
    ran = run_program(PRELUDE + textwrap.dedent(CORRECT[name]))
    assert_clean(ran)
    assert "itself failed" not in ran.trace.report("text")

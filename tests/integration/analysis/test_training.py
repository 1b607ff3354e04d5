"""Gradients and updates under DeepSpeed: each fault is found at its line, and the same code is clean where it works."""

from typing import NamedTuple

import pytest

from tests.support.advice import follow_advice
from tests.support.zero_program import alarms, assert_clean, program, results

LOOP = """
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
def backward():
    engine.backward(engine(x).float().pow(2).mean())
def total():
    with Gathered(list(model.parameters())):
        return sum(p.float().abs().sum().item() for p in model.parameters())
"""
NO_CLIPPING = {"gradient_clipping": 0.0}
ACCUMULATE = {**NO_CLIPPING, "gradient_accumulation_steps": 2}
BF16 = {**NO_CLIPPING, "bf16": {"enabled": True}}


class Case(NamedTuple):
    code: str
    """`# here` marks the line of the finding."""
    kind: str
    faulty: tuple
    """The ZeRO stages at which it draws a finding."""
    clean: tuple = ()
    extra: dict = NO_CLIPPING
    advice: str = ""


def between(line, *more, **options):
    code = "initialize(Net())\nfor _ in range(2):\n    backward()\n"
    code += "".join(f"    {one}\n" for one in line.splitlines()) + "    engine.step()\ntell(total())"
    return Case(code, "wrong-gradient", *more, **options)


CASES = {
    "clip": between(
        "nn.utils.clip_grad_norm_(model.parameters(), 0.05)  # here",
        (1, 2, 3),
        (0,),
        advice='"gradient_clipping": 0.05',
    ),
    "clip by value": between("nn.utils.clip_grad_value_(model.parameters(), 0.01)  # here", (2,), (0,)),
    "clip as the engine does": between(
        "nn.utils.clip_grad_norm_(model.parameters(), 0.5)", (), (3,), {"gradient_clipping": 0.5}
    ),
    "clip a staging copy": between(
        "nn.utils.clip_grad_norm_(model.parameters(), 0.05)  # here",
        (1,),
        extra={**BF16, "data_types": {"grad_accum_dtype": "fp32"}},
    ),
    "mask": between(
        "for p in model.parameters():\n    if p.grad is None:  # here\n        continue\n    p.grad.data.mul_(0)",
        (2, 3),
        (0,),
        advice="safe_set_full_grad",
    ),
    "mask with the accessors": between(
        "for p in model.parameters():\n    safe_set_full_grad(p, F.pad(safe_get_full_grad(p).flatten() * 0, (0, 2)))",
        (),
        (1, 2, 3),
    ),
    "norm": between(
        "norm = sum(g.norm() for p in model.parameters() if (g := p.grad) is not None)  # here", (3,), (0,)
    ),
    "unguarded norm": between("model.head.weight.grad.norm()  # here", (2, 3), (0,)),
    "fall back to the accessor": between(
        "for p in model.parameters():\n    g = p.grad\n    g = safe_get_full_grad(p) if g is None else g\n    g.norm()",
        (),
        (0, 2, 3),
    ),
    "only a test": between("assert all(p.grad is None for p in model.parameters())", (), (2, 3)),
    "average by hand": between(
        "for p in model.parameters():\n    if p.grad is not None:\n        dist.all_reduce(p.grad)", (), (2,)
    ),
    "read after the step": Case(
        "initialize(Net())\ntrain()\nnorms = [p.grad.norm() for p in model.parameters() if p.grad is not None]  # here",
        "wrong-gradient",
        (0, 3),
    ),
    "read after zero_grad": Case(
        "initialize(Net())\ntrain()\nmodel.zero_grad()\n"
        "[p.grad.norm() for p in model.parameters() if p.grad is not None]",
        "",
        (),
        (0, 3),
    ),
    "accessor after the step": Case(
        "initialize(Net())\ntrain()\nsafe_get_full_grad(model.head.weight).norm()  # here", "wrong-gradient", (0,), (3,)
    ),
    "setter after the step": Case(
        "initialize(Net())\ntrain()\nsafe_set_full_grad(model.body.bias, torch.zeros(32))  # here\ntrain()",
        "wrong-gradient",
        (3,),
    ),
    "drop a batch": between("model.zero_grad()  # here\nbackward()", (1, 2, 3), (0,)),
    "drop a batch through the engine": between("engine.zero_grad()  # here\nbackward()", (2, 3), (0,)),
    "drop a batch through its optimizer": between("engine.optimizer.zero_grad()  # here\nbackward()", (2,), (0, 3)),
    "clear before each batch": Case(
        "initialize(Net())\nfor _ in range(4):\n    model.zero_grad()  # here\n    backward()\n    engine.step()",
        "wrong-gradient",
        (0, 1),
        (2, 3),
        ACCUMULATE,
    ),
    "clear after each batch": Case(
        "initialize(Net())\nfor _ in range(4):\n    train()\n    engine.optimizer.zero_grad()  # here",
        "wrong-gradient",
        (3,),
        (2,),
        ACCUMULATE,
    ),
    "clear with no accumulation": Case(
        "initialize(Net())\nfor _ in range(3):\n    engine.optimizer.zero_grad()\n    train()\n    model.zero_grad()",
        "",
        (),
        (0, 2, 3),
    ),
    "accumulate twice over": Case(
        "initialize(Net())\nfor batch in range(8):\n    backward()\n    if batch % 2:\n        engine.step()  # here",
        "wrong-gradient",
        (2,),
        extra=ACCUMULATE,
    ),
    "left by another engine": Case(
        """maker, critic = initialize(nn.Linear(16, 16)), initialize(Net())
for _ in range(2):
    maker.backward(critic(maker(x)).mean())  # here
    maker.step()
    critic.backward(critic(x).mean())
    critic.step()""",
        "wrong-gradient",
        (2, 3),
    ),
    "one backward for two engines": Case(
        """maker, critic = initialize(nn.Linear(16, 16)), initialize(Net())
for _ in range(2):
    critic.backward(critic(maker(x)).mean())
    critic.step()
    maker.step()""",
        "",
        (),
        (3,),
    ),
    "unfreeze": Case(
        "net = Net()\nnet.body.requires_grad_(False)\ninitialize(net)\ntrain()\n"
        "for p in net.body.parameters():\n    p.requires_grad = True  # here\ntrain(2)",
        "never-trained",
        (0, 2, 3),
        advice="learning rate of 0",
    ),
    "freeze for a while": Case(
        "initialize(Net())\nmodel.body.requires_grad_(False)\ntrain()\nmodel.body.requires_grad_(True)\ntrain()",
        "",
        (),
        (0, 3),
    ),
    "step the client optimizer": Case(
        "initialize(Net())\nfor _ in range(2):\n    backward()\n    engine.basic_optimizer.step()  # here",
        "never-trained",
        (2, 3),
        (0,),
        advice="engine.step()",
    ),
    "step both": between("engine.basic_optimizer.step()", (), (2, 3)),
    "step the engine's optimizer": Case(
        "initialize(Net())\nfor _ in range(2):\n    backward()\n    engine.optimizer.step()\n    model.zero_grad()",
        "",
        (),
        (2,),
    ),
    "step the other engine": Case(
        "other = initialize(Net())\ninitialize(Net())\nfor _ in range(2):\n    other.backward(other(x).sum())  # here\n"
        "    train()",
        "never-trained",
        (3,),
    ),
    "load after initialize": Case(
        "initialize(Net())\nmodel.load_state_dict(Net().state_dict())  # here\ntrain(2)",
        "lost-write",
        (0, 1, 2),
        extra=BF16,
        advice="refresh_fp32_params",
    ),
    "load and refresh": Case(
        "initialize(Net())\nmodel.load_state_dict(Net().state_dict())\nengine.optimizer.refresh_fp32_params()\ntrain(2)",
        "",
        (),
        (0, 2),
        BF16,
    ),
    "load after training": Case(
        "initialize(Net())\ntrain()\nmodel.load_state_dict(Net().state_dict())\ntell(total())", "", (), (2,), BF16
    ),
    "write on one rank": Case(
        "initialize(Net())\nif rank == 0:\n    model.head.bias.data.zero_()\ntrain(2)", "replica-mismatch", (0,)
    ),
    "a second network beside the engine": Case(
        """encoder = nn.Linear(16, 16)
own = torch.optim.SGD(encoder.parameters(), lr=0.1)
initialize(Net())
for _ in range(3):
    engine.backward(engine(encoder(x)).pow(2).mean())
    engine.step()
    own.step()  # here""",
        "replica-mismatch",
        (1, 3),
    ),
    "a swap inside forward": Case(
        """class Cosine(Net):
    def forward(self, x):
        self.head.weight = nn.Parameter(F.normalize(self.head.weight))  # here
        return super().forward(x)
initialize(Cosine())(x)""",
        "replaced-parameter",
        (3,),
    ),
    "a swap between the optimizer and the engine": Case(
        """model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model.head = nn.Linear(32, 6)  # here
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
train()""",
        "replaced-parameter",
        (0, 1, 3),
    ),
    "trust ratio": Case(
        """class Lars(torch.optim.SGD):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(p.grad * p.norm() / p.grad.norm(), alpha=0.01)  # here
model = Net()
engine = deepspeed.initialize(model=model, optimizer=Lars(model.parameters()), config=config)[0]
train()""",
        "layout-mismatch",
        (2, 3),
        (0,),
    ),
    "sign descent": Case(
        """class Signum(torch.optim.SGD):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(p.grad.sign(), alpha=0.01)
model = Net()
engine = deepspeed.initialize(model=model, optimizer=Signum(model.parameters()), config=config)[0]
train()""",
        "",
        (),
        (3,),
    ),
}
EDITED = {
    "mask", "norm", "step the client optimizer", "unguarded norm",
}  # fmt: skip
"""The faults whose advice is an edit of the source."""


def run(run_program, case, stage):
    return run_program(program((stage, LOOP + case.code), extra=case.extra))


@pytest.mark.parametrize(("name", "stage"), [(name, stage) for name, case in CASES.items() for stage in case.faulty])
def test_a_fault_is_found(run_program, name, stage):
    case = CASES[name]
    ran = run(run_program, case, stage)
    report = ran.trace.report("text")
    assert [finding.kind for finding in alarms(ran)] == [case.kind], report
    (found,) = alarms(ran)
    assert "# here" not in case.code or found.site.line == ran.line("# here"), report
    follow_advice(run_program, ran, case.advice, name in EDITED)
    assert "itself failed" not in report


@pytest.mark.parametrize(("name", "stage"), [(name, stage) for name, case in CASES.items() for stage in case.clean])
def test_the_same_code_is_clean_where_it_works(run_program, name, stage):
    ran = run(run_program, CASES[name], stage)
    assert_clean(ran)
    assert "itself failed" not in ran.trace.report("text")


@pytest.mark.parametrize("name", ["clip", "mask", "drop a batch"])
def test_what_is_reported_does_change_the_result(run_program, name):
    code = LOOP + CASES[name].code
    whole, sharded = results(run_program(program((0, code), (3, code), extra=NO_CLIPPING)))
    assert whole != pytest.approx(sharded, rel=1e-5)


def test_a_clean_report_says_what_was_updated(run_program):
    code = "net = Net()\nnet.spare = nn.Linear(2, 2)\ninitialize(net)\ntrain(2)"
    ran = run_program(program((3, code)))
    assert_clean(ran)
    assert "4 of 6 trainable weights got an update" in " ".join(ran.trace.verdict.watched)


MOE = """
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.moe = MoE(32, nn.Linear(32, 32), num_experts=2, ep_size=2, use_rts=False)
    def forward(self, x):
        return self.head(self.moe(self.body(x))[0])
model = Sparse()
optimizer = torch.optim.SGD(split({"params": list(model.parameters()), "name": "all"}), lr=0.1)
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
train(3)
"""


def test_experts_rightly_differ_by_rank(run_program):
    ran = run_program(program((1, MOE + "torch.save(model.state_dict(), f'rank{rank}.pt')")))
    assert_clean(ran)
    assert "2 weights (4.22 kB) of experts that differ by rank" in ran.trace.verdict.watched[0]


def test_one_ranks_experts_are_not_the_model(run_program):
    ran = run_program(program((1, MOE + "if rank == 0:\n    torch.save(model.state_dict(), 'model.pt')")))
    (found,) = alarms(ran)
    assert found.kind == "empty-save" and all("experts" in name for name in found.parameters)

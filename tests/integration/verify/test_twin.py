"""`--verify` on real ranks: right programs equal their twins, and a fault is named where it first shows."""

import json

import pytest

import zeroscope
from tests.support.zero_program import alarms, assert_clean, program

ADAM = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        self.register_buffer("mean", torch.zeros(16))
        self.drop, self.head, self.gain = nn.Dropout(0.1), nn.Linear(16, 5), nn.Parameter(torch.ones([]))

    def forward(self, x):  # The key's bias has a gradient of zero, which Adam makes much of.
        self.mean += x.mean(0)
        return self.gain * self.head(self.drop(self.norm((self.query(x) @ self.key(x).T).softmax(-1) @ x + x)))

import time
torch.seed()
began = time.time()
with partitioning():
    model = Attention()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01), config=config)[0]
for step in range(8):
    loss = engine(torch.randn(4, 16).to(model.gain.dtype)).float().square().mean()
    engine.backward(loss)
    engine.step()
    print(f"loss {loss.item()} after {time.time() - began} s")
"""
TORCH = """
import os, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
rank = dist.get_rank()

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        return x + self.down(checkpoint(self.up, x, use_reentrant=False).tanh())

def train(model, data, passes=1, dtype=torch.float32):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for _ in range(4):
        for number in range(passes):
            if passes > 1:
                model.set_requires_gradient_sync(number == passes - 1)
            loss = model(torch.randn(4, 16, generator=data).to(dtype)).float().square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(loss.item())

torch.manual_seed(0)
own, same = torch.Generator().manual_seed(rank), torch.Generator().manual_seed(0)
"""
TENSOR_PARALLEL = """
model = nn.Sequential(Block(), Block()).to({dtype})
for block in model:
    parallelize_module(block, mesh, {{"up": ColwiseParallel(), "down": RowwiseParallel()}})
train(model, same, dtype={dtype})
"""
ON_META = """
with torch.device("meta"):
    model = nn.Sequential(Block(), Block())
for unit in (*model, model):
    fully_shard(unit, mesh=mesh)
model.to_empty(device="cpu")
for weight in model.parameters():
    nn.init.normal_(weight, std=0.1)
train(model, own)
"""
ON_A_GPU = f"""
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
{ADAM}
end.record()
print(f"{{start.elapsed_time(end):.0f}} ms, {{torch.cuda.max_memory_allocated()}} bytes")
"""
CLIPPED = {"gradient_clipping": 0.5}
RIGHT = {
    "ZeRO-3": (3, program((3, ADAM), extra=CLIPPED)),
    "ZeRO-3 in bf16": (3, program((3, ADAM), extra={"bf16": {"enabled": True}, "gradient_accumulation_steps": 2})),
    "ZeRO-2 in fp16": (2, program((2, ADAM), extra={"fp16": {"enabled": True, "initial_scale_power": 8}, **CLIPPED})),
    "ZeRO-1 with fp32 gradients": (
        2,
        program((1, ADAM), extra={"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    ),
    "loss.backward()": (2, program((3, ADAM.replace("engine.backward(loss)", "loss.backward()")))),
    "CUDA's events and memory figures": (2, program((3, ON_A_GPU))),
    "FSDP2, mixed and seeded by rank": (
        3,
        TORCH
        + """
torch.manual_seed(rank)
model = nn.Sequential(Block(), Block())
for unit in (*model, model):
    fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
train(model, own, passes=2)
""",
    ),
    "FSDP2 from the meta device": (2, TORCH + ON_META),
    "FSDP1": (2, TORCH + "train(FullyShardedDataParallel(Block(), device_id=torch.device('cpu')), own)"),
    "tensor parallelism": (2, TORCH + TENSOR_PARALLEL.format(dtype="torch.float32")),
    "tensor parallelism in bf16": (2, TORCH + TENSOR_PARALLEL.format(dtype="torch.bfloat16")),
}


def verified(run_program, code, **more):
    return run_program(program((3, code), **more), verify=True)


@pytest.mark.parametrize("name", RIGHT)
def test_rounding_is_no_difference(run_program, name):
    ranks, text = RIGHT[name]
    ran = run_program(text, ranks, verify=True)
    assert ran.trace.verification.outcome == "equal", ran.trace.verification.summary
    assert "gradients" in ran.trace.verification.summary and "updates" in ran.trace.verification.summary
    assert_clean(ran)


def test_the_sharded_run_gives_its_own_numbers(run_program):
    text = program((3, "initialize(Net())\ntell(train(3))"))
    assert run_program(text, verify=True).printed(0) == run_program(text).printed(0)


def test_a_finding_says_what_it_cost(run_program, tmp_path):
    ran = verified(run_program, "initialize(Net())\ntrain()\nprint(f'{model.head.weight.norm():.2f}')")
    (finding,) = alarms(ran)
    cost = next(place for place in finding.places if place.label == "cost")
    assert finding.kind == "unguarded-read"
    assert cost.text.startswith("the program prints `0.00`; unsharded it prints `1.")
    loaded = zeroscope.load(ran.trace.save(tmp_path / "run.zeroscope.json"))
    assert loaded.findings[0].places[-1].text == cost.text
    assert json.loads(loaded.report("json"))["verify"]["outcome"] == "different"
    assert "0.00" not in ran.trace.report("text", redact=True)


def test_a_fault_that_no_rule_knows(run_program):
    ran = verified(
        run_program,
        """
        class Normalised(torch.optim.SGD):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.1 * weight.grad / weight.grad.abs().max()

        model = Net()
        engine = deepspeed.initialize(model=model, optimizer=Normalised(model.parameters()), config=config)[0]
        engine.backward(engine(x).square().mean())
        engine.step()  # here
        """,
    )
    first, finding = ran.trace.verification.first, alarms(ran)[0]
    assert (first.quantity, first.name, first.step, first.rank) == ("update", "body.weight", 0, 0)
    assert (finding.kind, finding.parameters) == ("unsharded-mismatch", ("body.weight",))
    assert "# here" in finding.site.text and finding.moments == (first.moment,) and ran.trace.verdict.failed


def test_a_lost_initialisation_is_no_other_draw(run_program):
    code = "with partitioning():\n    net = Net()\nnn.init.normal_(net.head.weight, std=0.01)\ninitialize(net)\ntrain()"
    first = verified(run_program, code).trace.verification.first
    assert (first.quantity, first.name) == ("weight", "head.weight")


def test_the_first_nan_is_named(run_program):
    code = "initialize(Net())\ntrain()\nx[0, 0] = float('nan') if rank else 0\nengine(x)"
    told = verified(run_program, code).trace.verification
    odd = told.not_finite
    assert (told.outcome, odd.module, odd.rank, odd.step, odd.sharded) == ("inconclusive", "body", 1, 1, "NaN")


def test_chance_is_inconclusive(run_program):
    ran = verified(run_program, "initialize(Net())\nx = torch.tensor(list(os.urandom(64))).view(4, 16) / 99\ntrain()")
    assert ran.trace.verification.outcome == "inconclusive" and "not deterministic" in ran.trace.verification.summary
    assert_clean(ran)


def test_a_failure_is_set_beside_the_twin(run_program):
    told = verified(run_program, "initialize(Net())\nx @ model.body.weight.T").trace.verification
    assert (told.outcome, told.summary) == ("different", "The program raises RuntimeError; unsharded it finishes.")
    told = verified(run_program, "initialize(Net())\n1 / 0").trace.verification
    assert told.outcome == "inconclusive" and "Unsharded too, the program raises ZeroDivisionError" in told.summary


def test_the_twin_meets_the_files_of_before_and_leaves_those_of_the_run(run_program, tmp_path):
    (log := tmp_path / "log.txt").write_text("old\n")
    code = f"""
        initialize(Net())
        train()
        if rank == 0:
            print(open({str(log)!r}).read(), os.listdir({str(tmp_path)!r}))
            with open({str(log)!r}, "a") as file:
                file.write(f"stage {{engine.zero_optimization_stage():d}}\\n")
            os.mkdir({str(tmp_path / "out")!r})
        """
    assert verified(run_program, code).trace.verification.outcome == "equal"
    assert log.read_text() == "old\nstage 3\n" and (tmp_path / "out").is_dir()


def test_compare_sees_doubled_gradients_across_stages(run_program):
    def run(stage, factor):
        code = f"""
            model = Net()
            engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
            for _ in range(2):
                engine.backward({factor} * engine(x).square().mean() / 10)
                engine.step()
            """
        return run_program(program((stage, code)), checksums=True).trace

    plain = run(0, 1)
    assert plain.compare(run(2, 1)).divergence is None
    found = plain.compare(run(3, 2)).divergence
    assert (found.weight, found.gradient, found.step) == ("body.weight", True, 0)
    assert found.norms[1] == pytest.approx(2 * found.norms[0], rel=1e-4)

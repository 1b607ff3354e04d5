"""Updates that round away, and buffers that a cast rounds, each beside programs that lose nothing."""

from tests.integration.analysis.test_layouts import PRELUDE
from tests.support.scenes import assert_marked_findings
from tests.support.zero_program import program
from zeroscope.trace.events import Movement, StepSize

UPDATES = """
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy

def normed():
    return nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64, bias=False), nn.Linear(64, 6))

def fit(model, rate, make=torch.optim.AdamW, schedule=lambda step: 1, dtype=torch.bfloat16, closure=False):
    optimizer = make(model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    def evaluate():
        optimizer.zero_grad()
        model(x.to(dtype)).float().square().mean().backward()
    for _ in range(4):
        optimizer.step(evaluate) if closure else (evaluate(), optimizer.step())
        scheduler.step()

class Kahan(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            owed = self.state[weight].setdefault("owed", torch.zeros_like(weight))
            before = weight.clone()
            weight.add_(owed.sub_(weight.grad.sign(), alpha=self.param_groups[0]["lr"]))
            owed.add_(before - weight)

DDP, cpu = DistributedDataParallel, torch.device("cpu")
fit(DDP(normed().bfloat16()), 1e-5)  # warning: update_below_spacing
fit(DDP(normed().bfloat16()), 1e-5, closure=True)  # warning: update_below_spacing
fit(DDP(normed().bfloat16()), 1e-3)  # note: update_below_spacing
fit(DDP(normed().bfloat16()), 1e-2)
fit(DDP(normed().bfloat16()), 1e-2, schedule=lambda step: min(step, 1))
fit(DDP(normed().bfloat16()), 1e-2, schedule=lambda step: step / 1000)  # note: update_below_spacing
fit(DDP(normed().bfloat16()), 0.0)
fit(DDP(normed().bfloat16()), 1e-5, Kahan)
fit(DDP(normed()), 1e-5, dtype=torch.float32)
fit(shard(normed().bfloat16()), 1e-5)  # warning: update_below_spacing
fit(fully_shard(normed(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), 1e-5)
fit(FullyShardedDataParallel(normed().bfloat16(), device_id=cpu), 1e-5)  # warning: update_below_spacing
model = normed().bfloat16()  # warning: update_below_spacing
fit(FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True), 1e-5)
fit(FullyShardedDataParallel(normed(), device_id=cpu, mixed_precision=MixedPrecision(torch.bfloat16)), 1e-5)
"""

BUFFERS = """
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

class Holder(nn.Module):
    def __init__(self, values, use):
        super().__init__()
        self.body, self.use = nn.Linear(16, 8), use
        self.register_buffer("table", values)
    def forward(self, x):
        return self.use(self.body(x.to(self.body.weight.dtype)), self.table).float().mean()

def fit(model, steps=1, call=None, dtype=torch.float32):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(steps):
        (call or model)(x.to(dtype)).backward()
        optimizer.step()

def rotate(hidden, table):
    angles = (table[None, :, None].float().expand(1, -1, 1) @ torch.arange(4.0)[None, None]).transpose(1, 2)
    return hidden * torch.cat([angles, angles], -1).cos().to(hidden.dtype)

def count(hidden, table):
    table += 100
    return hidden

frequencies = 1 / 10000 ** (torch.arange(0, 8, 2) / 8)
alphas = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
t, low = torch.tensor([500, 600, 700, 800]), torch.bfloat16
fit(Holder(frequencies, rotate).to(low))  # warning: rounded_frequencies
fit(Holder(frequencies, rotate).half().float())  # warning: rounded_frequencies
fit(Holder(frequencies, rotate))
angles = torch.outer(torch.arange(512.0), frequencies.repeat(2))
fit(Holder(angles, lambda h, table: h * table[-4:].sin()).to(low))  # warning: rounded_angles
fit(Holder(angles.sin(), lambda h, table: h + table[-4:]).to(low))
fit(Holder(torch.randn(8) * 30, lambda h, table: h * (table * x[:, :1]).sin()).to(low))
fit(Holder(torch.arange(1024.0), lambda h, table: h + table[-8:] / 1024).to(low))  # warning: rounded_whole_numbers
fit(Holder(torch.arange(1024.0), lambda h, table: h + table[:8] / 1024).to(low))
fit(Holder(alphas, lambda h, table: h * (1 - table[t, None]).sqrt()).to(low))  # warning: rounding_magnified
fit(Holder((1 - alphas).sqrt(), lambda h, table: h * table[t, None]).to(low))
fit(Holder(alphas.sqrt(), lambda h, table: h * table.gather(0, t)[:, None]).to(low))
fit(Holder(torch.linspace(0.4, 0.5, 8), lambda h, table: (h - table) / table).to(low))
fit(Holder(torch.linspace(0, 1, 8), lambda h, table: h * (table - 0.43)).to(low))
fit(Holder(torch.tensor(0.07), lambda h, table: h / table).to(low))
fit(Holder(torch.polar(torch.ones(8), angles[1]), torch.mul).to(low))  # warning: imaginary_part_dropped
fit(nn.Sequential(nn.BatchNorm1d(16, affine=False), Holder(None, lambda h, _: h)).to(low), 6, dtype=low)
model = Holder(alphas, lambda h, _: h).to(low)  # warning: rounding_magnified
fit(model, call=lambda x: model(x * torch.sqrt(1.0 - model.table)[t, None]))
model = Holder(frequencies, rotate).to(low)
model.table = frequencies
fit(model)
model = Holder(frequencies, rotate).to(low)
model.table.data = frequencies
fit(model)
model = Holder(frequencies, rotate).to(low).float()
model.table.data.copy_(frequencies)
fit(model)
model = Holder(frequencies, lambda h, _: h).to(low)
saved = io.BytesIO()
torch.save([model.table, model.state_dict(), nn.Parameter(model.table * 2)], saved)
assert b"zeroscope" not in saved.getvalue() and repr(model.table).startswith("tensor(")
fit(model, 2)
assert type(model.table) is torch.Tensor
cpu, model = torch.device("cpu"), Holder(frequencies.clone(), rotate)
fit(FullyShardedDataParallel(model, device_id=cpu, mixed_precision=MixedPrecision(low)))
model, policy = Holder(frequencies.clone(), rotate), MixedPrecision(low, buffer_dtype=low)
wrapped = FullyShardedDataParallel(model, device_id=cpu, mixed_precision=policy)  # warning: rounded_frequencies
fit(wrapped)
fit(Holder(torch.zeros(()), count).to(low), 4)  # warning: counter_in_narrow_float
fit(Holder(torch.zeros((), dtype=torch.int64), count).to(low), 4)
fit(model := Holder(torch.zeros(()), count).half(), 4)  # note: counter_in_narrow_float
"""

ROTARY = """
class Rotary(Net):
    def __init__(self, steps):
        super().__init__()
        self.register_buffer("inv_freq", 1.0 / 10000 ** (steps() / 32))
        self.temperature = nn.Parameter(torch.tensor([0.07]))
    def forward(self, x):
        angles = torch.outer(torch.arange(4).float(), self.inv_freq.float())
        return super().forward(x * angles.cos().to(x.dtype)) * self.temperature

with partitioning():
    net = Rotary(lambda: torch.arange(0, 32, 2.0))  # warning: rounded_frequencies
initialize(net), train()
with partitioning():
    net = Rotary(lambda: torch.arange(0, 32, 2).float())
initialize(net), train()
class Cached(Net):
    def __init__(self):
        super().__init__()
        positions = torch.arange(0.0, 1024.0)  # warning: rounded_whole_numbers
        self.register_buffer("cosines", torch.outer(positions.float(), torch.rand(16)).cos())

with partitioning():
    net = Cached()
initialize(net), train()
config["data_types"] = {"buffer_dtype": "bf16"}
net = Rotary(lambda: torch.arange(0, 32, 2.0))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
engine = deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]  # warning: rounded_frequencies
train()
"""


def test_updates_that_round_away(run_program):
    ran = run_program(PRELUDE + UPDATES)
    assert_marked_findings(ran, "lost-precision")
    assert all("1.weight" in finding.parameters for finding in ran.trace.findings if finding.kind == "lost-precision")
    assert "did not move in any step that was measured" in ran.trace.verdict.watched[-1]


def test_buffers_that_a_cast_rounds(run_program):
    ran = run_program(PRELUDE + BUFFERS)
    assert_marked_findings(ran, "lost-precision")
    assert {finding.parameters for finding in ran.trace.findings if finding.kind == "lost-precision"} == {("table",)}


def test_deepspeed_moves_its_master_copies_and_can_round_a_buffer(run_program):
    small_steps = """
    net = Net()
    engine = deepspeed.initialize(model=net, optimizer=torch.optim.Adam(net.parameters(), 1e-6), config=config)[0]
    train(2)
    """
    ran = run_program(
        program(*[(stage, small_steps) for stage in (1, 2, 3)], (3, ROTARY), extra={"bf16": {"enabled": True}})
    )
    assert_marked_findings(ran, "lost-precision")
    assert {name for finding in ran.trace.findings for name in finding.parameters} >= {"inv_freq", "cosines"}
    details = ran.trace.run.catalog.details
    for optimizer in range(3):
        movements = [one for one in details if isinstance(one, Movement) and one.optimizer == optimizer]
        assert len({weight for movement in movements for weight in movement.moved}) == 4
        assert {movement.dtype for movement in movements} == {"float32"}
        sizes = [one for one in details if isinstance(one, StepSize) and one.optimizer == optimizer]
        assert sizes and all(one.rates == (1e-6,) and 1e-6 < one.size < 1e-4 for one in sizes)

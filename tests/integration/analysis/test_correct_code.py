"""Code that handles placeholders rightly draws no error and no warning."""

import pytest

from tests.support.misuses import BF16, DEFAULTS, OFFLOAD
from tests.support.zero_program import assert_clean, program, results

IDIOMS = """
    with partitioning():
        model = Net()
    print(model, model.head.weight, model.head.weight.dtype, model.head.weight.requires_grad)
    print(model.head.weight.shape)
    keys = list(model.state_dict())
    model.to("cpu").float().train().zero_grad()
    model.to(x.dtype)
    model.head.bias.data = F.pad(model.head.bias.data, (0, 0))
    sizes = [getattr(p, "ds_numel", p.numel()) for p in model.parameters()]
    def count(p):
        size = p.numel()
        if size == 0 and hasattr(p, "ds_numel"):
            size = p.ds_numel
        return size
    assert sum(sizes) == sum(map(count, model.parameters())) == 709
    x.to(model.head.weight).type_as(model.head.weight) + model.head.weight.new_zeros(16)

    nn.init.zeros_(model.head.bias)
    with Gathered(model.head.bias, modifier_rank=0):
        if rank == 0 or config["zero_optimization"]["stage"] == 0:
            nn.init.constant_(model.head.bias, 0.5)
    initialize(model)
    train(4)

    for p in model.parameters():
        missing = hasattr(p, "ds_id") and p.ds_status == deepspeed.zero.ZeroParamStatus.NOT_AVAILABLE
        with Gathered([p], enabled=missing):
            p.detach().norm()
    with Gathered(model.parameters()):
        values = model.state_dict()
        snapshot = {name: value.cpu() for name, value in model.state_dict().items()}
        clones = [p.detach().clone() for p in model.parameters()]
    torch.save(values, io.BytesIO())
    with torch.no_grad(), Gathered(model.head.weight):
        model.head.weight.data += 0.25
        model.head.weight.sum()
        model.head.weight.data -= 0.25
    train(2)
    sum(value.sum() for value in [*snapshot.values(), *clones])
    engine.save_checkpoint("saved")
    engine.load_checkpoint("saved")
    tell(train(2))
"""

MODELS = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
            self.experts = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        def forward(self, hidden):
            hidden = self.attention(hidden)
            return hidden + sum(expert(hidden) for expert in self.experts[:2])
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(8, 16))
        def forward(self, length):
            return self.table[:length]
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(16, 16), nn.Linear(16, 16, bias=False)
            self.head.weight = self.embed.weight
            self.frozen = nn.Linear(16, 16).requires_grad_(False)
            self.positions, self.blocks = Positions(), nn.ModuleList([Block(), Block()])
            self.scales = nn.ParameterList([nn.Parameter(torch.ones(16))])
            self.empty = nn.Parameter(torch.ones(1))
        def forward(self, x):
            hidden = self.frozen(self.embed(x.argsort(1)[:, :3]) + self.positions(3)) * self.scales[0] * self.empty
            for block, reentrant in zip(self.blocks, (True, False)):
                hidden = checkpoint(block, hidden, use_reentrant=reentrant) if self.training else block(hidden)
            return self.head(hidden) / self.embed.weight.shape[0] + F.linear(hidden, self.embed.weight) / 50
    model = Tied()
    deepspeed.utils.set_z3_leaf_modules(model.blocks[1], [Block])
    initialize(model)
    train(4)
    engine.eval()
    with torch.no_grad():
        tell(engine(x).float().pow(2).mean())
"""

SETTINGS = {
    "partitioned": {"zero": {"stage3_max_reuse_distance": 0}},
    "defaults": {"zero": DEFAULTS},
    "offload and accumulation": {"zero": OFFLOAD, "extra": {"gradient_accumulation_steps": 2}},
    "bf16": {"extra": BF16},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("code", [IDIOMS, MODELS], ids=["idioms", "models"])
def test_no_alarm_and_the_numbers_of_an_unsharded_run(run_program, code, setting):
    ran = run_program(program((0, code), (3, code), **SETTINGS[setting]))
    assert_clean(ran)
    unsharded, sharded = results(ran)
    assert sharded == pytest.approx(unsharded, rel=0.1 if setting == "bf16" else 1e-3)


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_any_number_of_ranks_with_two_engines(run_program, ranks):
    code = """
        reference, *_ = deepspeed.initialize(model=Net(), config=config)
        initialize(Net())
        for _ in range(2):
            with torch.no_grad():
                target = reference(x)
            engine.backward(F.mse_loss(engine(x), target))
            engine.step()
        reference.module.head.weight.sum()  # the one fault
    """
    ran = run_program(program((3, code), zero={"stage3_max_reuse_distance": 0}), ranks=ranks)
    (finding,) = ran.trace.findings
    assert (finding.model, finding.site.line) == ("Net (reference)", ran.line("the one fault"))
    assert finding.ranks == tuple(range(ranks))

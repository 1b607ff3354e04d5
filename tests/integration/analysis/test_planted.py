"""Random small models with one planted misuse, or none. The verdict must be what was planted."""

import os
import random

import pytest

from tests.support.misuses import BF16, OFFLOAD
from tests.support.zero_program import alarms, assert_clean, program

SEEDS = range(int(os.environ.get("ZEROSCOPE_SEEDS", "24")))
QUICK = (0, 1, 2, 3, 6, 21)
"""One seed for each kind, and one clean program."""
LAYERS = ("nn.Linear({w}, {w})", "nn.Linear({w}, {w}, bias=False)", "nn.LayerNorm({w})", "nn.PReLU({w})")
ROUTES = ("{p}", "{p}.data", "{p}.detach()", "{p}.detach().flatten()", "model.state_dict()[{name!r}]")
READS = ("{t}.sum()", "torch.linalg.vector_norm({t})", "torch.cat([{t}, {t}])", "({t} * 2).tolist()", "{t}.abs().max()")
WRITES = ("{t}.mul_(2)", "{t}.zero_()", "nn.init.uniform_({t})", "torch._foreach_add_([{t}], 1.0)")
SIZES = ("{p}.shape[0]", "{p}.numel()", "len({p})", "{p}.size(0)", "{p}.dim()")


def plant(rng, weight, name, path):
    """A kind, with a wrong statement and its mended form."""
    tensor = rng.choice(ROUTES).format(p=weight, name=name)
    read, write = rng.choice(READS).format(t=tensor), rng.choice(WRITES).format(t=tensor)
    save = rng.choice((f"torch.save({tensor}.detach(), io.BytesIO())", f"kept = copy.deepcopy({weight}.data)"))
    keeping = f"with Gathered({weight}, modifier_rank=0): {write}"
    return rng.choice([
        ("unguarded-read", read, f"with Gathered({weight}): {read}"),
        ("unguarded-read", f"{path}.forward(hidden)", f"{path}(hidden)"),
        ("lost-write", write, keeping),
        ("lost-write", f"with Gathered({weight}): {write}", keeping),
        ("placeholder-shape", f"size = {rng.choice(SIZES).format(p=weight)}", f"size = {weight}.ds_shape[0]"),
        ("empty-save", save, f"with Gathered({weight}): {save}"),
        ("replaced-parameter", f"{weight} = nn.Parameter(torch.ones({weight}.ds_shape, dtype=x.dtype))", "pass"),
    ])  # fmt: skip


def random_program(seed):
    rng = random.Random(seed)
    width = rng.choice((6, 7, 12))
    blocks = [[rng.choice(LAYERS).format(w=width) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))]
    block = rng.randrange(len(blocks))
    layer = rng.randrange(len(blocks[block]))
    path, name = f"model.blocks[{block}][{layer}]", f"blocks.{block}.{layer}.weight"
    kind, wrong, right = plant(rng, f"{path}.weight", name, path)
    faulty = rng.random() < 0.65
    setting = rng.choice([{}, {}, {"zero": OFFLOAD}, {"extra": BF16}, {"extra": {"gradient_accumulation_steps": 2}}])
    # With a master copy a right write must come before the engine; a swap is wrong only after it.
    early = kind != "replaced-parameter" and "(hidden)" not in wrong and (kind == "lost-write" or rng.random() < 0.4)
    planted = f"with torch.no_grad():\n    {wrong if faulty else right}  # planted"
    call = f"checkpoint(block, hidden, use_reentrant={rng.random() < 0.5})" if rng.random() < 0.4 else "block(hidden)"
    code = f"""
class Random(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, {width})
        self.blocks = nn.ModuleList([{", ".join(f"nn.Sequential({', '.join(layers)})" for layers in blocks)}])
        self.last = nn.Linear({width}, 2).requires_grad_({rng.random() < 0.7})
    def forward(self, x):
        hidden = self.first(x)
        for block in self.blocks:
            hidden = hidden + {call}
        return self.last(hidden)
with deepspeed.zero.Init(config_dict_or_path=config, enabled={early or rng.random() < 0.5}):
    model = Random()
hidden = torch.ones(4, {width}, dtype=x.dtype)
{planted if early else ""}
initialize(model)
train({rng.choice((2, 4))})
{"" if early else planted}
train(2)
"""
    return program((3, code), **setting), rng.choice((2, 2, 3)), (kind, name) if faulty else None


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[] if seed in QUICK else pytest.mark.slow) for seed in SEEDS]
)
def test_the_verdict_is_what_was_planted(run_program, seed):
    text, ranks, planted = random_program(seed)
    ran = run_program(text, ranks=ranks)
    if planted is None:
        assert_clean(ran)
        return
    report = ran.trace.report("text")
    assert [(finding.kind, finding.site.line) for finding in alarms(ran)] == [(planted[0], ran.line("# planted"))], (
        report
    )
    assert planted[1] in alarms(ran)[0].parameters, report

"""Where no edit fits, advice is a sketch with `...` for the user's lines. Filled in, each gives the right numbers."""

import re
import textwrap

import pytest

from tests.support import fsdp1_programs
from tests.support.zero_program import PRELUDE, alarms, assert_clean, program, results
from zeroscope.analysis.analyze import analyze
from zeroscope.analysis.systems.zero3.provider import Zero3

TRAINED = "initialize(Net())\ntrain()\n"
SAVED = "dist.barrier()\ntell(sum(value.sum() for value in torch.load('model.pt').values()))\n"
ZERO3 = {
    "a read": TRAINED + "tell(model.head.weight.sum())  #>",
    "a read of each weight, which raises at the first": TRAINED + "tell(max(p.max() for p in model.parameters()))  #>",
    "a read on one rank": TRAINED + "if rank == 0:  #-\n    tell(model.head.weight.sum())  #>",
    "a save": TRAINED + "torch.save(model.state_dict(), 'model.pt' if rank == 0 else os.devnull)  #>\n" + SAVED,
    "a save on one rank": TRAINED + "if rank == 0:  #-\n    torch.save(model.state_dict(), 'model.pt')  #>\n" + SAVED,
    "a save of tensors taken earlier": (
        TRAINED
        + "state = model.state_dict()  #>\ntorch.save(state, 'model.pt' if rank == 0 else os.devnull)  #>\n"
        + SAVED
    ),
    "a copy": TRAINED + "kept = [p.detach().clone() for p in model.parameters()]  #>\ntell(sum(p.sum() for p in kept))",
    "a write": TRAINED + "model.head.weight.data.mul_(0.5)  #>\ntell(train())",
    "a write to all weights at once": (
        TRAINED + "torch._foreach_mul_([p.data for p in model.parameters()], 0.5)  #>\ntell(train())"
    ),
    "a load": "other = Net().state_dict()\n"
    + TRAINED
    + "model.load_state_dict(other, strict=False)  #>\ntell(train())",
    "a library's initialiser": TRAINED + "nn.init.eye_(model.head.weight)  #>\ntell(train())",
    "a forward inside the gather": TRAINED + "with Gathered(model.head.weight):  #-\n    train()  #-\n"
    "    tell(model.head.weight.sum())  #>\n#+train()",
    "a gather on one rank": TRAINED
    + "weights = model.head.weight\nif rank == 0:  #-\n    with Gathered(weights):  #-\n"
    "        tell(weights.sum())  #>\ndist.barrier()",
    "a call before the engine": (
        "with partitioning():\n    model = Net()\nwith Gathered(model.parameters(), modifier_rank=0):\n"
        "    [nn.init.constant_(p, 0.1) for p in model.parameters()]\n"
        "try:  #-\n    tell(model(x).sum())  #>\nexcept RuntimeError: pass  #-\ninitialize(model)"
    ),
}
"""`#>` marks the lines that go into the sketch, and `#-` those that it replaces as well. `#+` goes before it."""
FSDP1 = {
    "a read": "tell(model.head(torch.ones(8)).sum())  #>",
    "a size": "tell(model.head.weight.shape[1])  #>",
    "a write": "model.head.weight.data[0] = 0.5  #>\ntell(train(model))",
    "a summon on one rank": (
        "if rank == 0:  #-\n    with FSDP.summon_full_params(model):  #-\n        tell(model.head.weight.sum())  #>\n"
        "dist.barrier()"
    ),
}
TELL = PRELUDE[PRELUDE.index("def tell") :]


def filled_in(code, ran):
    """The program as a reader would change it by the first sketch of the first finding."""
    advice = analyze(ran.trace.run).findings[0].advice
    sketch = next((found.code for found in advice if found.code.startswith(("with ", "# "))), None)
    assert sketch, ran.trace
    lines = code.splitlines()
    marked = [number for number, line in enumerate(lines) if line.endswith(("#>", "#-"))]
    body = textwrap.dedent("\n".join(line for line in lines if line.endswith("#>")))
    filled = re.sub(r"(?m)^( +)\.\.\..*$", lambda hole: textwrap.indent(body, hole[1]), sketch)
    before = [line[2:] for line in lines if line.startswith("#+")]
    return "\n".join([*lines[: marked[0]], *before, filled, *lines[marked[-1] + 1 :]])


@pytest.mark.parametrize("name", ZERO3)
def test_a_sketch_for_zero_3_gives_the_numbers_of_an_unsharded_run(run_program, name):
    faulty = run_program(program((3, ZERO3[name])))
    assert alarms(faulty)
    both = run_program(program((0, ZERO3[name]), (3, filled_in(ZERO3[name], faulty))))
    assert_clean(both)
    unsharded, mended = results(both)
    assert mended == pytest.approx(unsharded, rel=1e-4), both.source


@pytest.mark.parametrize("name", FSDP1)
def test_a_sketch_for_fsdp1_gives_the_numbers_of_an_unsharded_run(run_program, name):
    def start(strategy):
        wrapped = f"wrap(Net(), sharding_strategy=ShardingStrategy.{strategy})"
        return f"import json\n{TELL}torch.manual_seed(0)\ntrain(model := {wrapped})\n"

    code = FSDP1[name]
    faulty = run_program(fsdp1_programs.program(start("FULL_SHARD") + code, True))
    assert alarms(faulty)
    both = run_program(
        fsdp1_programs.program(f"{start('NO_SHARD')}{code}\n{start('FULL_SHARD')}{filled_in(code, faulty)}", True)
    )
    assert_clean(both)
    unsharded, mended = results(both)
    assert mended == pytest.approx(unsharded, rel=1e-4), both.source


def test_the_sketches_for_gradients_give_the_numbers_of_an_unsharded_run(run_program):
    start = "initialize(Net())\nengine.backward(engine(x).pow(2).mean())\nweight = p = model.head.bias\n"
    end = "\nengine.step()\ntell(train())"
    edit = "p.grad.mul_(3)"
    faulty = run_program(program((3, start + edit + end)))
    sketch = analyze(faulty.trace.run).findings[0].advice[0].code
    variable = sketch.partition(" = ")[0]
    both = run_program(
        program((0, start + edit + end), (3, start + sketch.replace("...", f"{variable}.mul_(3)") + end))
    )
    assert_clean(both)
    unsharded, mended = results(both)
    assert mended == pytest.approx(unsharded, rel=1e-4), both.source


def test_the_sketch_for_two_engines_keeps_their_gradients_apart(run_program):
    start = "maker, critic = initialize(nn.Linear(16, 16)), initialize(Net())\nfor _ in range(2):\n"
    makers, rest = (
        "maker.backward(critic(maker(x)).mean())",
        "maker.step()\ncritic.backward(critic(x).mean())\ncritic.step()",
    )
    faulty = run_program(program((2, start + textwrap.indent(f"{makers}\n{rest}", "    "))))
    sketch = next(advice.code for advice in alarms(faulty)[0].advice if "..." in advice.code)
    assert_clean(
        run_program(
            program(
                (
                    2,
                    start
                    + textwrap.indent(f"{sketch.replace('...', makers.replace('critic', 'model'))}\n{rest}", "    "),
                )
            )
        )
    )


def test_the_sketch_for_generation_gives_the_numbers_of_an_unsharded_run(run_program):
    start = """
class Talker(Net):
    @torch.no_grad()
    def generate(self, length):
        return sum(self(x).sum() for _ in range(length))
initialize(Talker())
"""
    call = "tell(model.generate(3))"
    (advice,) = Zero3.gather_once
    both = run_program(program((0, start + call), (3, start + advice.code.replace("model.generate(...)", call))))
    assert_clean(both)
    unsharded, mended = results(both)
    assert mended == pytest.approx(unsharded, rel=1e-4)

"""What a session's later cells and a paused run know of earlier cells, in a real kernel."""

import psutil
import pytest

from tests.integration.notebook.kernel import Kernel

DEFINITIONS = """
import math
import zeroscope
from statistics import mean

def build(stage=3):
    import deepspeed, torch
    class Net(torch.nn.Linear):
        pass
    torch.manual_seed(0)
    model = Net(3, 5)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]

def train(steps):
    import torch
    for _ in range(steps):
        engine.backward(engine(torch.ones(2, 3)).sum())
        engine.step()

def read():
    return engine.module.weight.square().sum()

def write():
    engine.module.weight.data.zero_()
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("k")) as started:
        started.run(DEFINITIONS)
        yield started


@pytest.fixture
def cell(kernel):
    yield lambda body, options="": kernel.run(f"%%zeroscope -n 2 --session lab --as run {options}\n{body}")
    kernel.run("%zeroscope stop lab")


def value(kernel, code):
    ran = kernel.run(code)
    assert ran.value, ran.text
    return eval(ran.value)


def test_a_name_belongs_to_the_ranks_only_once_they_have_bound_it(kernel, cell):
    kernel.run("history, rate, width = [], 1, 10")
    cell("import os\nhistory.append(os.environ['RANK'])\nrate")
    kernel.run("%zeroscope pull lab history")
    assert value(kernel, "history") == [["0"], ["1"]]
    assert "[1] ['1']" in cell("history").text

    cell("1 / 0\nrate = width = 0")
    kernel.run("rate, history = 2, ['new']")
    assert "[0-1] (2, 10, ['new'])" in cell("rate, width, history").text
    cell("rate += 1\ndel width")
    kernel.run("rate = 7")
    assert "[0-1] (3, 10)" in cell("rate, width").text


def test_each_cell_counts_its_own_steps_and_names_the_model_that_it_rebuilt(kernel, cell):
    cell("engine = build()\ntrain(1)")
    cell("kept = [engine]\nengine = build()\ntrain(3)\nread()", "--break step:2")
    assert value(kernel, "[(one.step, one.reason) for one in run.where()]") == [(2, "step 2 begins")] * 2
    assert value(kernel, "{model for model, _ in run.weights()}") == {"Net (earlier engine)", "Net (engine)"}
    assert value(kernel, "run.peek('weight').shape") == (5, 3)
    assert value(kernel, "[(one.model, one.step) for one in run.finish().findings]") == [("Net (engine)", 3)]
    report = cell("train(2)").text
    assert "partitioned by ZeRO-3, 2 steps" in report and value(kernel, "run.findings") == ()
    assert value(kernel, "len(zeroscope.load(run.save('cell.zeroscope.json')).findings)") == 0


@pytest.mark.parametrize(("call", "kind"), [("read()", "unguarded-read"), ("write()", "lost-write")])
def test_a_finding_pauses_each_cell_that_repeats_it_and_no_other(kernel, cell, call, kind):
    cell("engine = build()")
    for _ in range(2):
        cell(f"{call}\ntrain(1)", "--break finding")
        assert kind in value(kernel, "run.where()[0].reason")
        assert value(kernel, "[one.kind for one in run.finish().findings]") == [kind]
    cell(
        "import deepspeed\nwith deepspeed.zero.GatheredParameters(engine.module.weight):\n    read()", "--break finding"
    )
    assert value(kernel, "type(run).__name__, run.findings") == ("Trace", ())


def test_a_partitioned_weight_is_pulled_whole_and_its_placeholder_is_refused(kernel, cell):
    cell("import torch\nengine = build()\ntorch.manual_seed(0)\ntruth = torch.nn.Linear(3, 5).weight")
    cell("weights, state = dict(engine.module.named_parameters()), engine.module.state_dict()")
    kernel.run("%zeroscope pull lab weights\n%zeroscope pull lab truth")
    assert value(kernel, "[one['weight'].tolist() for one in weights]") == value(kernel, "[truth[0].tolist()] * 2")
    assert "an empty placeholder, taken from weight" in kernel.run("%zeroscope pull lab state").streams


def test_a_breakpoint_that_never_paused_says_why(kernel):
    specs = "--break gather:wieght --break step:4 --break line:9 --break finding"
    text = kernel.run(f"%%zeroscope -n 2 {specs}\nengine = build()\ntrain(2)").text
    assert "gather:wieght never paused the run: no weight has such a name. Did you mean weight?" in text
    assert "step:4 never paused the run: the program took 2 steps" in text
    assert "line:9 never paused" in text and text.count("never paused") == 3


def test_an_expression_knows_the_notebooks_imports_and_functions_but_not_its_values(kernel):
    kernel.run("loss = 5\ndef doubled(x):\n    return 2 * x")
    kernel.run("%%zeroscope -n 2 --as live\nmean, x = 'mine', 9\nbreakpoint()")
    assert value(kernel, "live.eval('math.sqrt(doubled(x) / 2), mean')") == [(3, "mine")] * 2
    assert "NameError" in value(kernel, "live.show('math.sqrt(loss)')[0]")
    kernel.run("live.stop();")


def test_running_a_cell_again_ends_the_ranks_that_debug_left_paused(kernel):
    code = "lives = [zeroscope.debug(lambda: breakpoint(), 1) for _ in 'ab']\n"
    code += "[one.eval('__import__(\"os\").getpid()')[0] for one in lives]"
    first, second = value(kernel, code), kernel.run(code)
    assert list(map(psutil.pid_exists, [*first, *eval(second.value)])) == [False, False, True, True]
    names = f"cell-{second.number}", f"cell-{second.number}.2"
    assert kernel.run("%zeroscope list").streams.endswith("".join(f"{x}: 1 rank on cpu, paused\n" for x in names))
    assert "The panel of a paused run" in kernel.run(f"%zeroscope show {names[1]}").text
    kernel.run("\n".join(f"%zeroscope stop {name}" for name in names))
    assert not any(map(psutil.pid_exists, eval(second.value)))

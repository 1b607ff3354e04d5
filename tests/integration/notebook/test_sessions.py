"""What a session's later cells and a paused run know of earlier cells, in a real kernel."""

import re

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


def test_a_name_that_only_a_function_uses_follows_the_notebook(kernel, cell):
    kernel.run("lr = 0.1\ndef helper(): return 1\ndef current(): return lr, helper()\ndef late(): return warmup")
    assert "[0-1] (0.1, 1)" in cell("def own(): return lr\ncurrent()").text
    kernel.run("lr = 0.5\ndef helper(): return 2")
    assert "[0-1] (0.5, 2)" in cell("current()").text
    assert "NameError" in cell("late()").text
    kernel.run("lr, warmup = 0.9, 3")
    assert "[0-1] (0.9, 3)" in cell("own(), late()").text


def test_pull_takes_an_expression_and_a_variable_that_one_rank_has(kernel, cell):
    cell("engine = build()\nif engine.global_rank == 1: best = 7")
    pulled = kernel.run("%zeroscope pull lab best  # of one rank")
    assert (pulled.streams, value(kernel, "best")) == ("Not defined on rank 0: None stands in.\n", [None, 7])
    kernel.run("weights = %zeroscope pull lab dict(engine.module.named_parameters())")
    assert value(kernel, "weights[1]['weight'].shape") == (5, 3)
    assert value(kernel, "%zeroscope pull lab {math.floor(1.5)}") == [{1}, {1}]
    assert "NameError: name 'absent' is not defined" in kernel.run("%zeroscope pull lab absent").streams


def test_a_pasted_script_gets_its_arguments_and_its_folder(kernel):
    script = "import argparse, os\nparser = argparse.ArgumentParser()\nparser.add_argument('-n', required=True)\n"
    script += "print(parser.parse_args().n, os.path.dirname(__file__) == os.getcwd())"
    assert "Give a cell its arguments after `--`" in kernel.run(f"%%zeroscope -n 2\n{script}").text
    ran = kernel.run(f"%%zeroscope -n 2 --as run -- -n 'two words'\n{script}")
    assert "[0-1] two words True" in ran.text and "Give a cell" not in ran.text
    assert value(kernel, "run.run.about.command") == "%%zeroscope -n 2 -- -n 'two words'"
    assert "Give a cell" not in kernel.run("%%zeroscope -n 1\nraise SystemExit(2)").text
    assert "own arguments go after `--`" in kernel.run(f"%%zeroscope --lr 3\n{script}").streams


@pytest.mark.parametrize("again", ["%%zeroscope --fxi\npass", "%%zeroscope -n 1 --verify\npass", "1 + 1"])
def test_whatever_a_paused_cell_runs_next_ends_its_ranks(kernel, again):
    kernel.run("%%zeroscope -n 1 --as live\nimport os\nbreakpoint()", cell="paused")
    (pid,) = value(kernel, "live.eval('os.getpid()')")
    assert psutil.pid_exists(pid)
    kernel.run(again, cell="paused")
    assert not psutil.pid_exists(pid)


def test_a_sessions_panel_comes_back_whatever_its_cell_runs_next(kernel):
    kernel.run("%%zeroscope -n 1 --session lab\nbreakpoint()", cell="paused")
    for again in ("1 + 1", "%%zeroscope --session lab\npass", "%zeroscope show lab"):
        assert sum(text.startswith("The panel") for text in kernel.run(again, cell="paused").history) == 1
    kernel.run("%zeroscope stop lab")


def test_a_fix_cell_shows_the_output_and_its_stage_and_can_be_interrupted(kernel):
    interrupts = []

    def interrupt(text):
        if "Running edit 1" in text and not interrupts:
            interrupts.append(kernel.manager.interrupt_kernel())

    ran = kernel.run("%%zeroscope -n 2 --fix\nengine = build()\nprint('built')\nread();", interrupt)
    assert any(re.search(r"Running the program as it is \(\d+ s in all\)", text) for text in ran.history)
    assert ran.text.count("[0-1] built") == 1 and "was interrupted. Nothing was changed" in ran.text
    assert "error[unguarded-read]" in ran.text and (ran.status, kernel.run("pass").status) == ("error", "ok")


def test_the_buttons_search_has_the_variables_that_the_run_had(kernel):
    kernel.run("fails = True")
    kernel.run("%%zeroscope -n 1 --as run\nassert not fails")
    kernel.run("fails = False\nfrom zeroscope.api.fixing.cells import _fix_of")
    assert value(kernel, "[one.kind for one in _fix_of(run.run.about.run_id).trace.findings]") == ["crash"]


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

"""The magics, in a real kernel."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from tests.integration.notebook.kernel import Kernel
from tests.support.decoding import decoded
from tests.support.waiting import eventually

MIME = "application/vnd.zeroscope+json"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("k")) as started:
        yield started


MODEL = """
import threading
WIDTH = 6
config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
def build():
    import deepspeed, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 2))
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
def penalty():
    return engine.module[0].weight.square().sum()
lock = threading.Lock()
"""


def test_loading_the_extension_is_light(kernel):
    assert kernel.run("import sys; [name for name in ('torch', 'numpy', 'rich') if name in sys.modules]").value == "[]"


def test_the_first_cell_finds_a_server_that_was_started_for_the_present_environment(kernel):
    def server():
        while not (found := psutil.Process(kernel.manager.provisioner.pid).children()) or not has_mode(found[0]):
            time.sleep(0.05)
        return found

    def has_mode(process):
        with contextlib.suppress(psutil.Error):
            return "MODE" in process.environ()

    kernel.run("%env MODE=new")
    (early,) = server()
    ran = kernel.run("%%zeroscope -n 2\nimport psutil\nprint(psutil.Process().parent().ppid())")
    assert f"[0-1] {early.pid}\n" in ran.text


def test_a_cell_sees_earlier_cells_and_its_report_shows_their_lines(kernel):
    earlier = kernel.run(MODEL)
    ran = kernel.run("""
        %%zeroscope -n 2 --as trace -o run.zeroscope.json.gz
        engine = build()
        print("<b>width</b>", WIDTH, end="\\n[Gloo] Rank 0 is connected\\n")
        penalty()
    """)
    output, report = ran.displays.values()
    assert output["text/plain"].startswith("[0-1] <b>width</b> 6\n[0-1] tensor(...")
    assert "tensor(0." in ran.whole
    assert "&lt;b&gt;width" in output["text/html"] and "of library chatter" in output["text/html"]
    assert {MIME, "text/html", "text/plain"} <= report.keys()
    assert "error[unguarded-read]" in report["text/plain"] and "weight.square().sum()" in report["text/plain"]
    assert any(text.startswith("starting 2 ranks") for text in ran.history)
    stack = kernel.run("[(one.file, one.line, one.text.strip()[:9]) for one in trace.findings[0].stack if one.user]")
    assert eval(stack.value) == [
        (f"<cell {ran.number}>", 4, "penalty()"),
        (f"<cell {earlier.number}>", 14, "return en"),
    ]
    check = "import sys, zeroscope; zeroscope.load('run.zeroscope.json.gz').findings[0].kind, 'torch' in sys.modules"
    assert kernel.run(check).value == "('unguarded-read', False)"


def test_every_redraw_is_filtered_unless_the_cell_asks_otherwise(kernel):
    body = "import time\npassword = 'fake-planted-value'\nprint(password)\ntime.sleep(1.5)\nprint('end')"
    ran = kernel.run(f"%%zeroscope -n 1\n{body}")
    assert any("<secret>" in text and "end" not in text.split() for text in ran.history)
    assert "fake-planted-value" in ran.whole and not any("fake-planted-value" in text for text in ran.history)
    output, report = kernel.run(f"%%zeroscope -n 1 --unfiltered\n{body}").displays.values()
    assert output["text/plain"] == "[0] fake-planted-value\n[0] end" and "fake-planted-value" not in decoded(
        str(report)
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%zeroscope\nlock.acquire()", "`lock` (a lock) cannot be sent to the ranks"),
        ("%%zeroscope -n two\npass", "invalid int value: 'two'"),
        ("%%zeroscope --as 2x\npass", "--as takes the name of a variable"),
        ("%%zeroscope -o absent/run.json\npass", "cannot write absent/run.json"),
        ("%%zeroscope\nx = 1\nx y", ", line 3: invalid syntax"),
        ("%zeroscope stop nothing", "there is no session 'nothing'"),
    ],
)
def test_wrong_usage_is_one_line(kernel, code, message):
    kernel.run(MODEL)
    text = kernel.run(code).streams
    assert text.startswith("UsageError: ") and message in text and len(text.splitlines()) == 1


def test_cells_outside_the_history_keep_their_own_lines(kernel):
    kernel.run("""
        get_ipython().run_cell("def fail():\\n    raise KeyError('here')")
        get_ipython().run_cell("%%zeroscope --as trace\\nfail()")
    """)
    lines = kernel.run("[one.text.strip() for one in trace.findings[0].stack]").value
    assert eval(lines) == ["fail()", "raise KeyError('here')"]


def test_a_partial_runs_where_the_notebook_has_imported_that_name(kernel):
    kernel.run("import zeroscope\nfrom functools import partial\ndef show(word):\n    print(word)")
    code = "zeroscope.run(partial(show, 'sent'), ranks=1, quiet=True).run.output[-1].text"
    assert kernel.run(code).value == "'sent'"


def test_an_interrupt_ends_the_ranks_and_gives_the_report_so_far(kernel):
    kernel.run(MODEL)
    interrupts = []

    def interrupt(text):
        if "busy at cell" in text and not interrupts:
            interrupts.append(kernel.manager.interrupt_kernel())

    ran = kernel.run("%%zeroscope --as trace\nimport time\nengine = build()\npenalty()\ntime.sleep(600)", interrupt)
    assert "unguarded-read" in ran.text and ran.status == "error"
    assert kernel.run("str(trace.run.about.ending)").value == "'interrupted'"
    assert kernel.run("pass").status == "ok"


def test_a_session_keeps_its_ranks_and_each_cell_has_its_own_report(kernel):
    kernel.run(MODEL + "kept = []")

    def cell(body, options=""):
        ran = kernel.run(f"%%zeroscope --session s --as trace {options}\n{body}")
        return ran, eval(kernel.run("[one.kind for one in trace.findings], trace.verdict.failed").value)

    assert cell("import torch\nengine = build()\nkept.append(1)", "-n 2")[1] == ([], False)
    assert cell("penalty()")[1] == (["unguarded-read"], True)
    assert cell("out = engine(torch.ones(2, WIDTH) * engine.global_rank)\nkept.append(2)")[1] == ([], False)
    assert cell("{}['missing']")[1] == (["crash"], True)
    kernel.run("WIDTH = 9")
    ran, verdict = cell("engine.backward(out.sum())\nengine.step()\nkept, WIDTH")
    assert ("[0-1] ([1, 2], 9)" in ran.text, verdict) == (True, ([], False))
    kernel.run("%zeroscope pull s out")
    assert kernel.run("[one.shape for one in out], bool((out[0] != out[1]).all())").value == "([(2, 2), (2, 2)], True)"
    assert "is a module" in kernel.run("%zeroscope pull s engine").streams
    assert "started with another -n" in cell("pass", "-n 3")[0].streams
    assert kernel.run("%zeroscope list").streams == "s: 2 ranks on cpu, 5 cells, idle\n"

    ran, verdict = cell("if engine.global_rank == 0: torch.distributed.barrier()")
    assert (
        verdict == (["rank-divergence"], True) and "gone with their variables, because they were deadlocked" in ran.text
    )
    assert "gone, because they were deadlocked" in cell("pass")[0].streams
    kernel.run("%zeroscope stop s")
    assert kernel.run("%zeroscope list").streams == "No sessions.\n"


def test_a_paused_cell_leaves_the_kernel_free(kernel):
    ran = kernel.run("%%zeroscope --as live\nimport os\nmine = int(os.environ['RANK'])\nbreakpoint()\nprint('on')")
    assert any("application/vnd.jupyter.widget-view+json" in data for data in ran.displays.values())
    assert kernel.run("live.eval('mine * 10'), live.where()[1].site.line").value == "([0, 10], 4)"
    assert kernel.run("[line.text for line in live.finish().run.output]").value == "['on']"


def test_a_sessions_cell_can_pause_and_the_session_goes_on(kernel):
    kernel.run("%%zeroscope --session p\ncount = 1")
    kernel.run("%%zeroscope --session p --break line:3 --as live\ncount += 1\ncount += 1")
    assert "still in an earlier cell" in kernel.run("%%zeroscope --session p\ncount").streams
    assert kernel.run("held = live; held.eval('count'), held.finish().verdict.failed").value == "([2, 2], False)"
    assert "[0-1] 3" in kernel.run("%%zeroscope --session p\ncount").text
    kernel.run("%zeroscope stop p")


def test_a_dry_cell_reports_its_memory_and_refuses_a_session(kernel):
    kernel.run(MODEL)
    cell = "%%zeroscope -n 64 --dry --gpu-memory 1GB --as trace{}\nengine = build()"
    report = list(kernel.run(cell.format("")).displays.values())[-1]
    assert report["text/plain"].startswith("memory: does not fit") and MIME in report
    assert kernel.run("trace.findings[0].kind").value == "'out-of-memory'"
    for more in (" --session one", " --fix"):
        assert "--dry" in kernel.run(cell.format(more)).streams


def test_a_lost_rank_ends_its_session_and_no_rank_outlives_a_killed_kernel(kernel):
    kernel.run("%%zeroscope --session lost\nimport os\npid = os.getpid()")
    os.kill(eval(kernel.run("%zeroscope pull lost pid").value)[1], signal.SIGKILL)
    lost = "gone, because rank 1 was lost to SIGKILL"
    assert eventually(lambda: lost in kernel.run("%zeroscope list").streams, seconds=30)

    kernel.run("%%zeroscope --session kept\nx = 1")
    process = psutil.Process(int(kernel.run("import os; os.getpid()").value))
    family = process.children(recursive=True)
    assert len(family) >= 4
    process.kill()
    _, alive = psutil.wait_procs(family, 10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []

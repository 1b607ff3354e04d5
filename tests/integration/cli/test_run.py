"""The command as a shell sees it."""

import os
import re
import signal
import subprocess
import sys

import pexpect
import pytest

import zeroscope
from zeroscope.analysis.rules.registry import KINDS
from zeroscope.cli import main
from zeroscope.demos import DEMOS

COMMAND = [sys.executable, "-m", "zeroscope"]
HEALTHY = "import os, sys\nprint('words', sys.argv[1:])\nprint('rank', os.environ['RANK'], file=sys.stderr)\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs `main` in this process, where the parent is warm. Returns the status, standard output and error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zeroscope.launch.forkserver.pool.SERVERS.learning", True)
    (tmp_path / "train.py").write_text(HEALTHY)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*words):
        try:
            status = main(words)
        except SystemExit as leaving:
            status = leaving.code
        return status, *capfd.readouterr()

    yield run
    signal.signal(signal.SIGTERM, handler)


def test_help_imports_nothing_heavy():
    code = "import sys; from zeroscope.cli import main\ntry: main(['run', '--help'])\nfinally: print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "--hang-after" in loaded and not {"numpy", "torch", "rich", "msgspec", "IPython"} & set(loaded)


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_output_passes_through_and_the_programs_words_are_its_own(command, program):
    status, out, err = command("run", "-n", "3", "-o", "t.zeroscope.json", *program, "-n", "--help", "a b")
    assert status == 0 and out.startswith("[0-2] words ['-n', '--help', 'a b']\n")
    assert sorted(err.splitlines()) == ["[0] rank 0", "[1] rank 1", "[2] rank 2"]
    assert (
        zeroscope.load("t.zeroscope.json").run.about.command
        == f"zeroscope run -n 3 {' '.join(program)} -n --help 'a b'"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "name a script"),
        (["run", "absent.py"], "cannot read absent.py: No such file"),
        (["run", "."], "cannot read .: Is a directory"),
        (["run", "-m", "absent.module"], "there is no module absent"),
        (["run", "-n", "0", "train.py"], "number of ranks"),
        (["run", "-n", "4096", "--device", "cuda", "train.py"], "needs a GPU, and torch sees none"),
        (["run", "-o", "train.py", "train.py"], "-o takes NAME.zeroscope.json"),
        (["run", "--break", "never", "train.py"], "not a place to break at"),
        (["explain", "lost-writes"], "did you mean lost-write?"),
        (["demo", "nothing"], "invalid choice"),
    ],
)
def test_wrong_usage_exits_2(command, words, message):
    status, out, err = command(*words)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err


def test_a_failing_program_exits_1(command, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('no data')")
    status, out, err = command("run", "train.py")
    assert (status, err) == (1, "[0-1] no data\n") and "error[crash]" in out


def test_a_trace_is_not_lost_with_the_folder_that_it_was_meant_for(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "out").mkdir()
    (tmp_path / "train.py").write_text("import os\nif os.environ['RANK'] == '0': os.rmdir('out'), open('out', 'w')")
    status, _, err = command("run", "-o", "out/t.zeroscope.json", "train.py")
    assert status == 2 and zeroscope.load(err.split("the trace is in ")[1].strip()).run.about.ending == "finished"


@pytest.mark.parametrize("kind", KINDS)
def test_explain(command, kind):
    status, out, _ = command("explain", kind)
    assert status == 0 and out.startswith(f"{kind}: ") and KINDS[kind].right.strip().splitlines()[-1].strip() in out


@pytest.mark.parametrize("name", DEMOS)
def test_each_demo_shows_its_fault_and_writes_its_page(command, name):
    status, out, _ = command("demo", name)
    first = zeroscope.load(f"zeroscope-{name}.html").findings[0]
    assert (status, first.kind, first.site.file) == (0, DEMOS[name][0], f"{name.replace('-', '_')}.py")
    assert f"[{first.kind}]" in out


PAUSING = """\
import torch
torch.manual_seed(0)
layer = torch.nn.Linear(3, 2)
for turn in range(2):
    out = layer(torch.ones(3))
print("end")
import time; time.sleep(600)
"""


def test_the_prompt_the_status_line_and_ctrl_c_in_a_terminal(tmp_path):
    (tmp_path / "train.py").write_text(PAUSING)
    words = [*COMMAND[1:], "run", "--break", "module:Linear", "-o", "t.zeroscope.json", "train.py"]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    with pexpect.spawn(COMMAND[0], words, cwd=tmp_path, env=environment, encoding="utf-8", timeout=90) as terminal:

        def say(line):
            terminal.sendline(line)
            terminal.expect_exact("(zeroscope) ")
            return terminal.before

        terminal.expect_exact("ranks 0-1 paused in step 0: entering the forward of Linear")
        terminal.expect_exact("(zeroscope) ")
        assert "out = layer(torch.ones(3))" in say("where")
        assert "turn = 0" in say("locals 1")
        assert re.search(r"rank 1: 42\s+$", say("eval @1 6 * 7"))
        assert "ranks 0-1: NameError" in say("nonsense")
        assert "6 elements" in say("peek weight")
        assert "does not index an axis" in say("peek weight[9]")
        assert "leaving the forward" in say("step out")
        say("c")
        assert "ranks 0-1: 1" in say("turn")
        terminal.sendline("finish")
        terminal.expect_exact("[0-1] end")
        terminal.expect_exact("ranks 0-1: busy at train.py, line 7")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
        assert "interrupted" in terminal.before
    assert terminal.exitstatus == 1 and zeroscope.load(tmp_path / "t.zeroscope.json").run.about.ending == "interrupted"

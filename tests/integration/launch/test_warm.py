"""A warm start never changes a result."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import zeroscope
from zeroscope.launch.forkserver.pool import SERVERS
from zeroscope.launch.process.messages import Needs
from zeroscope.trace.events import Kind

TRAINING = """
import json, os
import deepspeed, torch
from torch import nn

config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
deepspeed.ops.__compatible_ops__ = {}  # so that torchrun compiles nothing either
torch.manual_seed(int(os.environ["RANK"]))
model = nn.Sequential(nn.Linear(300, 301), nn.Dropout(0.1), nn.Linear(301, 3))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
losses = []
for _ in range(3):
    loss = engine(torch.randn(2, 300)).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item().hex())
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump({"losses": losses, "threads": torch.get_num_threads(), "environment": dict(os.environ)}, file)
"""
OWN_TO_A_RUN = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "GLOO_SOCKET_IFNAME"}


def was_cold(ran):
    return [remark for remark in ran.trace.run.about.remarks if "started cold" in remark]


def test_warm_cold_and_torchrun_agree_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TRAINING)

    def results():
        found = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
        for rank, one in enumerate(found):
            (tmp_path / f"rank{rank}.json").unlink()
            one["environment"] = {name: text for name, text in one["environment"].items() if name not in OWN_TO_A_RUN}
        return found

    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node", "2", "train.py"], env=os.environ, check=True, capture_output=True)
    expected = results()
    traces = []
    for cold in (False, True):
        traces.append(zeroscope.run("train.py", 2, quiet=True, cold=cold))
        for found, wanted in zip(results(), expected, strict=True):
            assert (found["losses"], found["threads"]) == (wanted["losses"], wanted["threads"])
            assert wanted["environment"].items() - found["environment"].items() <= from_the_agent(wanted)
    timeless = set(Kind) - {Kind.WAIT, Kind.DONE, Kind.FACT}
    warm, cold = (
        [rank.rows["kind"][rank.positions(*timeless)].tolist() for rank in trace.run.ranks] for trace in traces
    )
    assert warm == cold and traces[0].findings == traces[1].findings == ()


def from_the_agent(result):
    """What torchrun's own process leaks to its workers."""
    return {item for item in result["environment"].items() if item[0] == "TORCHELASTIC_SIGNALS_TO_HANDLE"}


def test_no_state_is_left_and_seeds_differ(run_program):
    text = """
        import random, numpy, torch
        print(hasattr(torch, "left_behind"), torch.get_default_dtype())
        print(random.random()), print(numpy.random.rand()), print(torch.rand(1, dtype=torch.float64).item())
        torch.left_behind = True
        torch.set_default_dtype(torch.float16)
    """
    printed = [ran.printed(rank) for ran in (run_program(text), run_program(text)) for rank in range(2)]
    assert {lines[0] for lines in printed} == {"False torch.float32"}
    assert len({number for lines in printed for number in lines[1:]}) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="a scheduling policy of Linux")
def test_gloos_threads_are_scheduled_as_batch_and_the_callers_are_not(run_program):
    text = """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        threads = [int(one) for one in os.listdir("/proc/self/task") if "gloo" in open(f"/proc/{one}/comm").read()]
        print({os.sched_getscheduler(thread) for thread in threads})
    """
    assert run_program(text, device="cpu").printed(0) == [str({os.SCHED_BATCH})]
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


WHO = "import os, torch\nprint(os.getpid(), os.environ['WORLD_SIZE'], torch.rand(1).item())"


def ranks_standing_by(run_program):
    """Those that the parent forks after a run of two."""
    run_program(WHO)
    deadline, parent = time.monotonic() + 60, psutil.Process(SERVERS._servers[-1].process.pid)
    while time.monotonic() < deadline:
        with contextlib.suppress(psutil.Error):
            ranks = [rank for agent in parent.children() for rank in agent.children()]
            if len(ranks) == 2:
                return ranks
        time.sleep(0.05)
    pytest.fail("no ranks were forked ahead")


def test_ranks_that_were_forked_ahead_take_the_next_run_with_seeds_of_their_own(run_program):
    waiting = ranks_standing_by(run_program)
    ran = run_program(WHO)
    pids, _, draws = zip(*(ran.printed(rank)[0].split() for rank in (0, 1)), strict=True)
    assert set(map(int, pids)) == {rank.pid for rank in waiting} and draws[0] != draws[1]


@pytest.mark.parametrize("ranks", [2, 3], ids=["one was killed", "the run has more"])
def test_ranks_that_do_not_suit_are_replaced_and_end(run_program, ranks):
    waiting = ranks_standing_by(run_program)
    if ranks == 2:
        waiting[0].kill()
        while waiting[0].status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    ran = run_program(WHO, ranks)
    assert [ran.printed(rank)[0].split()[1] for rank in range(ranks)] == [str(ranks)] * ranks
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in psutil.wait_procs(waiting, 5)[1])


def test_runs_share_a_parent_and_edited_modules_take_effect(tmp_path):
    (tmp_path / "train.py").write_text("import psutil, shape\nprint(shape.WIDTH, psutil.Process().parent().ppid())")
    printed = []
    for width in (8, 128):
        (tmp_path / "shape.py").write_text(f"WIDTH = {width}")
        printed.append(zeroscope.run(tmp_path / "train.py", 2, quiet=True).run.output[0].text.split())
    assert [width for width, _ in printed] == ["8", "128"]
    assert printed[0][1] == printed[1][1]


JIT = "import torch\nprint(bool(torch.jit._state._enabled))"


def test_a_changed_variable_that_is_read_at_import_takes_effect(run_program, monkeypatch):
    assert run_program(JIT).output == "True"
    early = run_program(f"import os\nos.environ['PYTORCH_JIT'] = '0'\n{JIT}")
    assert (early.output, was_cold(early)) == ("False", [])
    monkeypatch.setenv("PYTORCH_JIT", "0")
    assert run_program(JIT).output == "False"


def test_a_variable_that_each_rank_computes_before_its_imports_starts_it_cold(run_program):
    ran = run_program(f"import os\nos.environ['PYTORCH_JIT'] = os.environ['RANK']\n{JIT}")
    assert [ran.printed(rank) for rank in range(2)] == [["False"], ["True"]]
    assert was_cold(ran) == [
        "The ranks were started cold, because the program sets PYTORCH_JIT, which importing torch reads."
    ]


def test_a_users_module_hides_an_installed_one(run_program):
    ran = run_program("import tqdm\nprint(tqdm.MINE)", files={"tqdm.py": "MINE = 'mine'"})
    assert ran.output == "mine" and "tqdm.py takes the name" in was_cold(ran)[0]


def test_a_folder_late_on_the_callers_path_hides_nothing(tmp_path, monkeypatch):
    """As setuptools' `_vendor` folder is, with its own `packaging`."""
    (tmp_path / "numpy.py").write_text("")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert "cold" not in " ".join(zeroscope.run(lambda: None, 1, quiet=True).run.about.remarks)


def test_an_assignment_that_can_only_follow_the_imports_keeps_the_start_warm(run_program):
    helper = "import os\ndef pick(gpu):\n    os.environ['CUDA_VISIBLE_DEVICES'] = gpu"
    assert was_cold(run_program("import torch, helper", files={"helper.py": helper})) == []


def test_a_guessed_import_never_costs_a_program_its_warm_start(tmp_path, monkeypatch):
    preloaded = library_preloaded(tmp_path, monkeypatch, "import os; os.environ.get('MODE')")
    preloaded.has_guessed = True
    preloaded.load(["library"])
    assert preloaded.meet(Needs(later_settings={"MODE": frozenset()})).stale
    assert not preloaded.meet(Needs(("library",), later_settings={"MODE": frozenset()})).stale


@pytest.mark.slow
def test_spare_processes_hash_strings_as_new_interpreters_do(run_program, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    text = "import sys\nprint(hash('layer'), 'torch' in sys.modules)"
    lines = [ran.printed(rank)[0] for ran in (run_program(text), run_program(text)) for rank in range(2)]
    assert len(set(lines)) == 4 and all(line.endswith("True") for line in lines)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import os; rank = os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("import random; random.random()", "draws random numbers"),
        ("raise OSError", "fails"),
    ],
)
def test_an_import_that_differs_between_ranks_spoils_the_parent(tmp_path, monkeypatch, text, reason):
    preloaded = library_preloaded(tmp_path, monkeypatch, text)
    refusal = preloaded.meet(Needs(("library",)))
    assert (refusal.reason, refusal.stale, refusal.culprit) == (f"importing library {reason}", True, "library")


def test_an_edited_library_spoils_the_parent(tmp_path, monkeypatch):
    preloaded = library_preloaded(tmp_path, monkeypatch, "import os; settings = dict(os.environ)")
    assert preloaded.meet(Needs(("library", "unlisted"))) is None
    assert "library" in sys.modules and "unlisted" not in sys.modules
    (tmp_path / "library.py").unlink()
    assert preloaded.meet(Needs()).reason.endswith("library.py has changed")


def test_a_module_that_an_import_writes_to_a_temporary_folder_may_vanish(tmp_path, monkeypatch):
    from zeroscope.launch import preload

    preloaded = library_preloaded(tmp_path, monkeypatch, "")
    folder = tempfile.TemporaryDirectory()
    monkeypatch.setattr(preload.weakref.finalize, "_registry", [folder._finalizer])
    Path(folder.name, "generated.py").write_text("")
    monkeypatch.setitem(sys.modules, "generated", SimpleNamespace(__file__=f"{folder.name}/generated.py"))
    preloaded.load(["library"])
    folder.cleanup()
    assert preloaded.meet(Needs()) is None


def library_preloaded(folder, monkeypatch, text):
    from zeroscope.launch import preload

    for name in ("library", "unlisted"):
        (folder / f"{name}.py").write_text(text)
        sys.modules.pop(name, None)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(preload, "LIBRARIES", {"library"})
    monkeypatch.setattr(preload, "_ALWAYS", ())
    monkeypatch.setattr(preload, "weakref", SimpleNamespace(finalize=SimpleNamespace(_registry=())))
    others = set(threading.enumerate())  # which earlier tests have left in this process
    alone = SimpleNamespace(active_count=lambda: 1 + len(set(threading.enumerate()) - others))
    monkeypatch.setattr(preload, "threading", alone)
    monkeypatch.setattr(preload.gc, "freeze", lambda: None)
    return preload.Preloaded({})

"""`attach`, `explain` and `report` on real jobs that zeroscope did not start."""

import contextlib
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import zeroscope
from tests.integration.launch.test_recording import TOOLS, TORCHRUN, finished, started, two_nodes  # noqa: F401
from zeroscope.api.attach import attach
from zeroscope.cli import main
from zeroscope.errors import LaunchError

LOCAL = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
SECRET = "correct-horse-battery"
STAGES = f"""\
import os, time, torch, torch.distributed as dist

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        open("loading", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        return index

def train(password="{SECRET}"):
    if dist.get_rank() == 1:
        next(iter(torch.utils.data.DataLoader(Rows(), num_workers=1)))
    dist.barrier()
    total = torch.ones(1)
    while total:
        total = torch.tensor([float(not os.path.exists("stop"))])
        dist.all_reduce(total, dist.ReduceOp.MIN)
        open("training", "w").close()
    open(f"parted{{dist.get_rank()}}", "w").close()
    if dist.get_rank() == 0:
        dist.all_reduce(total)
    dist.barrier()

dist.init_process_group("gloo")
train()
"""
TIMES_OUT = """\
import datetime, os, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for _ in range(3):
    dist.all_reduce(torch.ones(4))
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
try:
    if rank == 1:
        dist.broadcast(torch.ones(3), 0)
    else:
        dist.all_reduce(torch.ones(5))
except RuntimeError:
    with open(f"dumps/trace_{rank}", "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())
    while len(os.listdir("dumps")) < 2:
        time.sleep(0.01)
    import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(0.3)
    raise
"""
ZERO3 = """\
import deepspeed, torch, torch.distributed as dist

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=torch.nn.Sequential(torch.nn.Linear(8, 8)), config=config)
engine(torch.ones(8))
engine(torch.ones(8))
open("parted", "w").close()
if dist.get_rank() == 0:
    engine.module[0](torch.ones(8))
dist.barrier()
"""


def line_of(source, part):
    return next(number for number, text in enumerate(source.splitlines(), 1) if part in text)


def wait_for(job, *files):
    while not all(file.exists() for file in files):
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.05)
    time.sleep(0.3)


def look(*pids, seconds=1.0):
    try:
        return attach(pids, seconds)
    except LaunchError as error:
        if "no right" in str(error):
            pytest.skip("this user may not trace processes")
        raise


def test_attach_tells_a_slow_rank_from_a_running_job_and_from_a_deadlock(tmp_path, capsys):
    (tmp_path / "train.py").write_text(STAGES)
    with started([*LOCAL, "train.py"], tmp_path, DB_PASSWORD=SECRET) as job:
        wait_for(job, tmp_path / "loading")
        (slow,) = look(job.pid).findings
        assert (slow.severity, slow.ranks, slow.site.line) == ("warning", (1,), line_of(STAGES, "DataLoader"))
        assert "in the data loader" in slow.sides[0].text and slow.sides[1].text == "waits in `barrier`"

        (tmp_path / "go").touch()
        wait_for(job, tmp_path / "training")
        assert [finding for finding in look(job.pid).findings if finding.kind == "rank-divergence"] == []

        (tmp_path / "stop").touch()
        wait_for(job, tmp_path / "parted0", tmp_path / "parted1")
        ranks = psutil.Process(job.pid).children()
        for rank in ranks:  # as on two nodes
            assert main(["attach", "--seconds", "0.5", "-o", str(tmp_path / "stacks"), str(rank.pid)]) == 0
        assert all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks) and job.poll() is None
    trace = zeroscope.load(tmp_path / "stacks")
    (finding,) = trace.findings
    assert (finding.kind, finding.severity) == ("rank-divergence", "error")
    assert finding.site.line == line_of(STAGES, "get_rank() == 0") and "rank 0 took this branch" in finding.label
    assert trace.run.about.command.endswith("--nproc-per-node 2 -m zeroscope record --light -o runs train.py")
    assert "def train(" in trace.run.catalog.sources["train.py"] and SECRET not in trace.run.catalog.sources["train.py"]


def test_a_log_and_the_flight_recorder_agree_with_torchs_analyser(tmp_path, capsys):
    (tmp_path / "train.py").write_text(TIMES_OUT)
    (tmp_path / "dumps").mkdir()
    (tmp_path / "job.log").write_text(finished([*LOCAL, "train.py"], tmp_path, 1, TORCH_FR_BUFFER_SIZE="100"))
    lines = {(0,): line_of(TIMES_OUT, "ones(5)"), (1,): line_of(TIMES_OUT, "broadcast")}
    assert main(["explain", "-o", str(tmp_path / "log.zeroscope.json"), str(tmp_path / "job.log")]) == 0
    for source in ("log.zeroscope.json", "dumps"):
        (finding,) = zeroscope.load(tmp_path / source).findings
        assert finding.kind == "rank-divergence"
        assert {side.ranks: side.stack[0].line for side in finding.sides} == lines
    if (TOOLS / "torchfrtrace").exists():
        for file in (tmp_path / "dumps").iterdir():  # It needs the group's name, which gloo leaves out.
            dump = pickle.loads(file.read_bytes())
            dump["pg_config"] = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}}
            file.write_bytes(pickle.dumps(dump))
        theirs = finished([TOOLS / "torchfrtrace", "dumps"], tmp_path)
        assert "COLLECTIVE_TYPE_MISMATCH" in theirs
        number = re.search(r"sequence number: (\d+)", theirs)[1]
        assert all(side.text.endswith(f"number {number}") for side in finding.sides)


def alone(script, folder):
    """Run a shell script where it sees only its own processes."""
    isolated = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace cannot be made here")
    return finished([*isolated, "bash", "-c", script], folder)


def test_with_no_argument_attach_finds_the_ranks_under_any_launcher(tmp_path):
    (tmp_path / "rank.py").write_text("import os, time\nopen(os.environ['RANK'], 'w').close()\ntime.sleep(99)\n")
    (tmp_path / "launch.py").write_text(
        "import os, subprocess, sys\n"
        "for rank in sys.argv[1:]:\n"
        "    last = subprocess.Popen([sys.executable, 'rank.py'], env=os.environ | {'RANK': rank, 'WORLD_SIZE': '8'})\n"
        "last.wait()\n"
    )
    script = """
        zeroscope attach
        SLURM_PROCID=1 SLURM_NTASKS=4 python launch.py 2 3 &
        until [ -e 2 -a -e 3 ]; do sleep 0.1; done
        zeroscope attach --seconds 0.3
        MASTER_PORT=1 python launch.py 4 &
        until [ -e 4 ]; do sleep 0.1; done
        zeroscope attach; echo status $?
    """
    output = " ".join(alone(script, tmp_path).split())
    assert "none of your processes" in output and "ranks 2-3 have not moved" in output and "2 of 8 ranks" in output
    assert "several jobs" in output and output.endswith("status 2")


def test_without_the_right_to_trace_attach_says_how_to_get_it(tmp_path, capsys):
    if os.getuid() or not shutil.which("setpriv"):
        pytest.skip("only root can start a process that it may not trace afterwards")
    sleeper = [sys.executable, "-c", "import time; print(flush=True); time.sleep(99)"]
    with started(sleeper, tmp_path, RANK="0", WORLD_SIZE="1") as rank:
        rank.stdout.readline()
        command = ["setpriv", "--bounding-set=-sys_ptrace", TOOLS / "zeroscope", "attach", rank.pid]
        assert "SYS_PTRACE" in finished(command, tmp_path, status=2)
    assert main(["attach", str(2**30)]) == 2 and "no process" in capsys.readouterr().err


@pytest.mark.slow
def test_zero3_on_two_nodes(tmp_path, two_nodes):  # noqa: F811
    folders = [tmp_path / "a", tmp_path / "b"]
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, (inside, folder) in enumerate(zip(two_nodes, folders, strict=True)):
            folder.mkdir()
            (folder / "train.py").write_text(ZERO3)
            words = ["--nnodes=2", f"--node-rank={number}", "--master-addr=192.0.2.1", "train.py"]
            jobs.append(stack.enter_context(started([*inside, *TORCHRUN, *words], folder, GLOO_SOCKET_IFNAME="cable")))
        for inside, folder, job in zip(two_nodes, folders, jobs, strict=True):
            wait_for(job, folder / "parted")
            finished([*inside, "zeroscope", "attach", "--seconds=1", "-o", "stacks", job.pid], folder)
    (finding,) = json.loads(zeroscope.load(*folders).report("json"))["findings"]
    assert finding["site"]["line"] == line_of(ZERO3, "get_rank")
    assert "ZeRO-3's gather for a `Linear`" in finding["sides"][0]["text"]

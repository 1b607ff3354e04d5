"""`zeroscope record` and `zeroscope.record` on real ranks, under the launchers that users have."""

import contextlib
import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import zeroscope
from zeroscope.cli import main
from zeroscope.launch.record import launcher_env
from zeroscope.trace.events import Kind

TOOLS = Path(sys.executable).parent
RECORD = ["zeroscope", "record", "-o", "streams", "train.py"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

FAULTY = """\
import deepspeed, torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
model = torch.nn.Linear(8, 8)
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
deepspeed.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero})
for _ in range(2):
    print("size", model.weight.norm().item(), flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
PLAIN = """\
import os, sys, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
for step in range(20):
    time.sleep(0.02 * dist.get_rank())
    dist.all_reduce(torch.ones(4))
os.write(1, b"arguments %a" % sys.argv[1:])  # in one piece, as the ranks share a pipe
dist.destroy_process_group()
"""
HANGING = """\
import os, torch, torch.distributed as dist, zeroscope

with zeroscope.record("streams"):
    rank = int(os.environ["SLURM_PROCID"])
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    if rank == 0:
        dist.broadcast(torch.ones(4), src=1)
    dist.barrier()
"""


@contextlib.contextmanager
def started(command, folder, **environment):
    """A process with its output in a pipe. It and its descendants are gone afterwards."""
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PATH": f"{TOOLS}:{os.environ['PATH']}", **environment}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([str(word) for word in command], cwd=folder, env=variables, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                for one in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    one.kill()
            process.kill()


def finished(command, folder, status=0, **environment) -> str:
    with started(command, folder, **environment) as process:
        output = process.communicate(timeout=280)[0]
    assert process.returncode == status, output
    return output


def times(run, operation, kind=Kind.COLLECTIVE) -> list[list[int]]:
    """For each rank, when its collectives of one operation were issued, or done."""
    events = (run.events(rank, rank.positions(kind)) for rank in run.ranks)
    return [[event.time for event in own if event.detail.operation == operation] for own in events]


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_under_torchrun_each_rank_prints_its_first_finding_and_the_job_goes_on(tmp_path, capsys):
    (tmp_path / "train.py").write_text(FAULTY)
    output = finished(
        [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", *RECORD], tmp_path
    )
    assert output.count("error[unguarded-read]") == 2 and "on rank 0" in output and "on rank 1" in output
    assert output.index("error[unguarded-read]") < output.index("size") and output.count("size 0.0") == 4
    assert main(["report", str(tmp_path / "streams"), "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    first = report["findings"][0]
    assert (first["kind"], first["ranks"], first["parameters"]) == ("unguarded-read", [0, 1], ["weight"])
    assert (first["site"]["file"], first["site"]["line"], report["run"]["ending"]) == ("train.py", 9, "finished")

    stream = next(tmp_path.glob("streams/*/rank1.zeroscope-stream"))
    whole, lengths = stream.read_bytes(), []
    for size in range(1200, len(whole), 100):
        stream.write_bytes(whole[:size])
        lengths.append(len(zeroscope.load(tmp_path / "streams").run.rank(1).rows))
    assert lengths == sorted(lengths) and lengths[0] == 0 < lengths[-1]


@pytest.mark.parametrize("launcher", ["deepspeed", "accelerate"])
@pytest.mark.slow
def test_under_other_launchers_the_script_gets_its_arguments(tmp_path, launcher):
    (tmp_path / "train.py").write_text(PLAIN)
    words = {
        "deepspeed": ["--num_accelerators=2", f"--master_port={free_port()}", "--hostfile=none", "--module"],
        "accelerate": ["launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}", "-m"],
    }[launcher]
    output = finished([TOOLS / launcher, *words, *RECORD, "-o", "x"], tmp_path)
    assert ("arguments ['--local_rank=1', '-o', 'x']" if launcher == "deepspeed" else "arguments ['-o', 'x']") in output
    trace = zeroscope.load(tmp_path / "streams")
    assert np.shape(times(trace.run, "all_reduce")) == (2, 20) and not trace.verdict.failed
    assert trace.run.about.command == "zeroscope run -n 2 train.py -o x"


def test_a_job_is_reported_while_it_hangs_and_after_it_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(HANGING)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "train.py"]
        ranks = [stack.enter_context(started(command, tmp_path, SLURM_PROCID=rank, **slurm)) for rank in "01"]
        deadline, kinds = time.monotonic() + 120, []
        while kinds != ["rank-divergence"] and time.monotonic() < deadline:
            time.sleep(0.5)
            with contextlib.suppress(zeroscope.TraceError):
                kinds = [finding.kind for finding in zeroscope.load(tmp_path / "streams").findings]
        time.sleep(3)
        assert kinds == ["rank-divergence"] and [rank.poll() for rank in ranks] == [None, None]
        for sent in (signal.SIGSTOP, signal.SIGKILL):
            for rank in ranks:
                rank.send_signal(sent)
    trace = zeroscope.load(tmp_path / "streams")
    assert (trace.findings[0].kind, trace.findings[0].site.line) == ("rank-divergence", 8)
    assert "still running, or killed" in trace.report()

    next(tmp_path.glob("streams/*/rank1.zeroscope-stream")).unlink()
    assert "rank 1" in zeroscope.load(tmp_path / "streams").report().partition("\n")[0].lower()


@pytest.fixture
def two_nodes():
    """Two network namespaces and a cable between them: for each, the words that run a command there."""
    names = [f"zeroscope-{os.getpid()}-{side}" for side in "ab"]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        steps += [f"-n {name} {step}" for step in (f"addr add 192.0.2.{number}/24 dev cable", "link set cable up")]
        steps.append(f"-n {name} link set lo up")
    steps.append(f"netns exec {names[0]} true")
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need the `ip` command")
    try:
        for step in steps:
            done = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"network namespaces cannot be made here: {done.stderr.strip()}")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


SKEW = """\
import time
_now = time.time_ns
time.time_ns = lambda: _now() - 1234_500_000_000
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.mark.slow
def test_two_nodes_with_skewed_clocks_and_no_shared_folder(tmp_path, two_nodes):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
        (folder / "train.py").write_text(PLAIN)
    (folders[1] / "sitecustomize.py").write_text(SKEW)
    with contextlib.ExitStack() as stack:
        nodes = []
        for number, (inside, folder) in enumerate(zip(two_nodes, folders, strict=True)):
            words = ["--nnodes=2", f"--node-rank={number}", "--master-addr=192.0.2.1", "-m", *RECORD]
            environment = {"GLOO_SOCKET_IFNAME": "cable", "PYTHONPATH": str(folder), "SLURM_STEP_ID": str(number)}
            nodes.append(stack.enter_context(started([*inside, *TORCHRUN, *words], folder, **environment)))
        outputs = [node.communicate(timeout=200)[0] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], outputs
    run = zeroscope.load(*(folder / "streams" for folder in folders)).run
    apart = float(run.about.remarks[-1].split("up to ")[1].split()[0].replace(",", ""))
    assert abs(apart - 1234.5) < 0.1 and run.about.ending == "finished"
    issued = list(run.events(run.rank(0), run.rank(0).positions(Kind.COLLECTIVE)))[-20:]
    entered = dict(zip((event.subject for event in issued), np.max(times(run, "all_reduce"), axis=0), strict=True))
    # The late rank may find a collective complete, and then records no wait.
    ends = [event for rank in run.ranks for event in run.events(rank, rank.positions(Kind.DONE))]
    left = [event for event in ends if event.detail.operation == "all_reduce"]
    assert len(left) >= 20 and all(entered[event.subject] <= event.time for event in left)


def test_a_second_run_in_a_folder_is_kept_apart_and_errors_pass_through(tmp_path, capsys):
    (tmp_path / "train.py").write_text("import sys\nif sys.argv[1:]:\n    open('no-such-file')\nsys.exit(3)\n")
    command = [sys.executable, "-m", *RECORD]
    assert finished(command, tmp_path, status=3) == ""
    output = finished([*command, "fail"], tmp_path, status=1)
    assert output.startswith('Traceback (most recent call last):\n  File "') and output.count("  File ") == 1
    assert main(["report", str(tmp_path / "streams")]) == 2
    assert "2 different runs" in capsys.readouterr().err
    assert main(["report", str(tmp_path / "streams"), "--run", "latest"]) == 0
    assert "FileNotFoundError" in capsys.readouterr().out
    assert "No such file" in finished([*command[:-1], "missing.py"], tmp_path, status=2)
    assert "cannot record in" in finished([*command[:-2], "train.py", "train.py"], tmp_path, status=2)


def test_what_was_private_on_the_cluster_is_hidden_on_another_machine(tmp_path):
    (tmp_path / "train.py").write_text(
        "import getpass, os\n"
        "raise OSError(f\"{getpass.getuser()} at {os.environ['HOME']}: {os.environ['HUB_TOKEN']}\")\n"
    )
    there = {"LOGNAME": "mkowalski", "HOME": "/nfs/people/7", "HUB_TOKEN": "open-sesame"}
    finished([sys.executable, "-m", *RECORD], tmp_path, status=1, **there)
    assert getpass.getuser() != "mkowalski"
    assert "<user> at ~: <secret>" in zeroscope.load(tmp_path / "streams").report(width=200)


def test_the_working_directory_shadows_no_import_of_the_script(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "train.py").write_text("import colorsys\nprint(colorsys.ONE_THIRD)\n")
    (tmp_path / "colorsys.py").write_text("")
    assert finished([sys.executable, "-m", *RECORD[:-1], "job/train.py"], tmp_path).startswith("0.333")


def test_a_ranks_number_comes_from_the_nearest_launcher(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch.distributed", raising=False)
    slurm = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "64"}
    assert launcher_env.own_rank({}) == (0, 1) and launcher_env.own_rank(slurm) == (1, 2)
    assert launcher_env.own_rank({**slurm, "RANK": "9", "WORLD_SIZE": "16"}) == (9, 16)
    with pytest.raises(zeroscope.LaunchError, match="RANK='2' and WORLD_SIZE='2' name no rank"):
        launcher_env.own_rank({"RANK": "2", "WORLD_SIZE": "2"})


SPAWNING = """\
import os, torch, torch.distributed as dist, zeroscope

def work(rank):
    with zeroscope.record("streams"):
        dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(4))
    with zeroscope.record("streams"):
        dist.barrier()
        dist.barrier()
    dist.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_spawned_ranks_learn_their_number_from_the_group_and_each_block_is_a_run(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    finished([sys.executable, "train.py"], tmp_path)
    with pytest.raises(zeroscope.TraceError, match=r"2 different runs.*2 of 2 ranks.*2 of 2 ranks"):
        zeroscope.load(tmp_path / "streams")
    trace = zeroscope.load(tmp_path / "streams", run="latest")
    assert np.shape(times(trace.run, "barrier")) == (2, 2) and not trace.verdict.failed

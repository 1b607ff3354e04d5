"""Writes the pieces of a job's log, in the words of torch and the launchers."""

PACKAGES = "/opt/env/lib/python3.11/site-packages"
C10D = f"{PACKAGES}/torch/distributed/distributed_c10d.py"
TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 9000ms for recv operation"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"


def traceback(line, code, error, inside=None, prefix=""):
    """Of `train.py`, with one frame of `torch.distributed` below it if `inside` names its function."""
    lines = ["Traceback (most recent call last):", f'  File "/job/train.py", line {line}, in <module>', f"    {code}"]
    lines += [f'  File "{C10D}", line 2900, in {inside}', "    work.wait()", "    ^^^^^^^^^^^"] if inside else []
    return [prefix + text for text in (*lines, error)]


def of_rank(rank, *args):
    return traceback(*args, prefix=f"[rank{rank}]: ")


def watchdog(rank, number, operation, numel=1, out=None, in_group=None, guid="0(default_pg)"):
    local, start = rank if in_group is None else in_group, f"[rank{rank}]:[E301 02:07:08.4082 ProcessGroupNCCL.cpp:616]"
    work = f"SeqNum={number}, OpType={operation}, NumelIn={numel}, NumelOut={out or numel}, Timeout(ms)=600000"
    caught = f"[Rank {local}] Watchdog caught collective operation timeout: WorkNCCL({work}) ran for 600011 ms"
    group = f"[PG ID 0 PG GUID {guid} Rank {local}]"
    return [
        f"{start} {caught}",
        f"{start} {group} Timeout at NCCL work: {number}, last enqueued NCCL work: {number + 2}, "
        f"last completed NCCL work: {number - 1}.",
        f"  what():  {group} Process group watchdog thread terminated with exception: {caught}",
    ]


def torchrun(rank, code, others=1):
    """What torchrun prints when one rank has failed."""
    api = "0301 02:07:09.1 77 torch/distributed/elastic/multiprocessing/api.py:897]"
    return [
        *(f"W{api} Sending process {200 + other} closing signal SIGTERM" for other in range(others)),
        f"E{api} failed (exitcode: {code}) local_rank: {rank % 8} (pid: 199) of binary: /opt/env/bin/python",
        "Traceback (most recent call last):",
        f'  File "{PACKAGES}/torch/distributed/run.py", line 910, in run',
        "    elastic_launch(",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "Root Cause (first observed failure):",
        f"  rank      : {rank} (local_rank: {rank % 8})",
        f"  exitcode  : {code} (pid: 199)",
    ]


def py_spy(pid, *frames, heading=""):
    """`frames` are innermost first."""
    start = [f"Process {pid}: python -u train.py", "Python v3.11.7 (/opt/env/bin/python3.11)", ""]
    monitor = ['Thread 7 (idle): "Thread-1"', "    wait (threading.py:324)", "    _bootstrap (threading.py:973)"]
    return [heading, *start, f'Thread {pid} (idle): "MainThread"', *(f"    {frame}" for frame in frames), *monitor]

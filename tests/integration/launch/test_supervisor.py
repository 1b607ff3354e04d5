"""Real ranks, from their start to their end."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import zeroscope
from tests.support.waiting import eventually
from zeroscope.api.run import plan_for
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.run import Ending

GROUP = """\
import os, signal, sys, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
"""


def program(text):
    return GROUP + textwrap.dedent(text)


def exits(ran):
    return [(rank.exit.status, rank.exit.signal, rank.exit.by_launcher) for rank in ran.trace.run.ranks]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_program_ends_as_it_would_under_python(run_program):
    ran = run_program(
        program("""
        import atexit, gzip, threading
        plain, packed = open(f"plain{rank}", "w"), gzip.open(f"packed{rank}", "wt")
        plain.write("kept"), packed.write("kept too")
        atexit.register(print, "exit handler")
        threading.Timer(0.2, print, ["thread"]).start()
        print(os.getcwd(), __name__, sys.argv, os.path.isabs(__file__), sys.path[0] == os.getcwd())
        """)
    )
    import gzip

    first, *rest = ran.printed(1)
    folder = first.split()[0]
    assert first.endswith(" __main__ ['train.py'] True True") and rest == ["thread", "exit handler"]
    with open(f"{folder}/plain1") as plain, gzip.open(f"{folder}/packed1", "rt") as packed:
        assert (plain.read(), packed.read()) == ("kept", "kept too")
    assert (ran.trace.run.about.ending, exits(ran)) == (Ending.FINISHED, [(0, "", False)] * 2)


def test_nothing_listens_beyond_loopback(run_program):
    ran = run_program(
        program("""
        import psutil
        sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
        listening = [one.laddr for one in sockets if one.status == "LISTEN"]
        assert int(os.environ["MASTER_PORT"]) in [address.port for address in listening] and len(listening) > 1
        print(*sorted({address.ip for address in listening}))
        dist.barrier()
        """)
    )
    assert ran.output in ("127.0.0.1", "127.0.0.1 ::1")


def test_a_traceback_that_all_ranks_share_appears_once(run_program):
    ran = run_program(program("time.sleep(rank / 2)\nraise ValueError('bad batch')"))
    assert ran.output.count("Traceback") == 1 and "zeroscope/launch" not in ran.output
    assert [line.ranks for line in ran.trace.run.output if line.text == "ValueError: bad batch"] == [(0, 1)]
    assert [(finding.kind, finding.ranks) for finding in ran.trace.findings] == [("crash", (0, 1))]


def test_the_peers_of_a_rank_that_raises_are_ended_by_the_launcher(run_program):
    ran = run_program(program("if rank == 1: sys.exit(3)\ndist.barrier()"))
    assert exits(ran) == [(None, "SIGKILL", True), (3, "", False)]
    assert [(finding.kind, finding.ranks) for finding in ran.trace.findings] == [("crash", (1,))]


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGKILL", "SIGSTOP"])
def test_a_signal_is_told_and_the_lost_connection_is_folded_away(run_program, name):
    ran = run_program(program(f"if rank == 1: os.kill(os.getpid(), signal.{name})\ndist.barrier()"))
    assert exits(ran)[1] == (None, name, False)
    assert [(finding.kind, finding.ranks) for finding in ran.trace.findings] == [("crash", (1,))]
    assert "Traceback" not in ran.output


def test_a_proven_deadlock_is_ended(run_program):
    ran = run_program(program("dist.broadcast(torch.ones(1), src=1 - rank)"))
    assert ran.trace.run.about.ending is Ending.DEADLOCK
    assert ran.trace.findings[0].kind == "rank-divergence"


def test_a_slow_rank_shows_in_the_status_and_is_left_to_finish(tmp_path):
    go = tmp_path / "go"
    text = program(f"""
        def load():
            while not os.path.exists({str(go)!r}): time.sleep(0.05)
        if rank == 1: load()
        dist.barrier()
    """)
    (tmp_path / "slow.py").write_text(text)
    supervisor = Supervisor(plan_for(tmp_path / "slow.py", 2, (), (), {}))
    try:
        status = eventually(lambda: (now := supervisor.news()[2]).seconds > 3 and "load (" in now.delays[0] and now)
        assert status.delays[0].startswith("rank 1: busy at ") and "slow.py, line 8)" in status.delays[0]
        assert status.delays[1].startswith("rank 0: waiting in barrier at ")
    finally:
        go.touch()
    assert supervisor.wait(60) and supervisor.snapshot().about.ending is Ending.FINISHED


@pytest.mark.parametrize(("option", "ending"), [("timeout", Ending.TIMEOUT), ("hang_after", Ending.HANG)])
def test_limits_end_the_ranks_and_their_children(run_program, option, ending):
    text = program("import subprocess\nprint(os.getpid(), subprocess.Popen(['sleep', '600']).pid)\ntime.sleep(600)")
    ran = run_program(text, **{option: 2})
    assert (ran.trace.run.about.ending, ran.trace.verdict.failed) == (ending, True)
    pids = list(map(int, ran.output.split()))
    assert len(pids) == 4 and eventually(lambda: all(map(is_gone, pids)), 5)


def test_two_runs_at_once_do_not_collide():
    def total(value):
        def train():
            import torch
            import torch.distributed as dist

            dist.init_process_group("gloo")
            tensor = torch.tensor(value)
            time.sleep(0.5)
            dist.all_reduce(tensor)
            print(tensor.item())

        return [line.text for line in zeroscope.run(train, 2, quiet=True).run.output if not line.chatter]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(total, [1, 10])) == [["2"], ["20"]]


def test_nothing_outlives_a_launcher_that_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(program("open(f'up{rank}', 'w').close()\ntime.sleep(600)"))
    (tmp_path / "temporary").mkdir()
    command = [sys.executable, "-c", "import zeroscope; zeroscope.run('train.py', 2)"]
    launcher = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path / "temporary")})
    try:
        eventually(lambda: len(list(tmp_path.glob("up?"))) == 2)
        family = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    finally:
        launcher.send_signal(signal.SIGKILL)
        launcher.wait()
    # the fork server, the agent, two ranks, and the shell that removes the run's folder
    assert len(family) == 5 and eventually(lambda: all(map(is_gone, family)), 10)
    assert not list((tmp_path / "temporary").glob("zeroscope-*"))


@pytest.mark.parametrize("cold", [False, True])
def test_an_interrupt_before_the_ranks_are_up_still_gives_a_trace(tmp_path, cold):
    (tmp_path / "train.py").write_text("import os; os.environ['FOR_A_NEW_PARENT'] = '1'\nimport torch")
    supervisor = Supervisor(plan_for(tmp_path / "train.py", 2, (), (), {"cold": cold}))
    supervisor.stop()
    trace = zeroscope.Trace(supervisor.snapshot())
    assert trace.verdict.failed and "interrupted" in trace.report() and not supervisor.workers.job.folder.exists()


def test_a_data_loader_with_workers_runs(run_program):
    ran = run_program(program("print(sum(map(int, torch.utils.data.DataLoader(range(10), num_workers=1))))"))
    assert (ran.printed(0), ran.trace.verdict.failed) == (["45"], False)


def test_a_script_that_does_not_parse_gives_a_report(run_program):
    ran = run_program("x = (\n")
    assert "SyntaxError" in ran.output and ran.trace.findings[0].kind == "crash"


def test_breakpoint_is_passed_over_when_nobody_could_resume(run_program):
    ran = run_program("breakpoint()\nprint('on')")
    assert ran.output == "on" and any("breakpoint()" in remark for remark in ran.trace.run.about.remarks)

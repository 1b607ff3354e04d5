"""How `zeroscope run` tells a caught time-out, an early exit and a file that was edited meanwhile."""

import pytest

from tests.support.builder import briefs
from zeroscope.trace.run import Ending

PROBE = """
    import torch, torch.distributed as dist
    from datetime import timedelta
    soon = timedelta(seconds=3)
    dist.init_process_group("gloo")
    side, rest = dist.new_group(), dist.new_group()
    limited = dist.new_group(timeout=soon)
    if dist.get_rank() != 1:
        try:
            WAIT  #!
        except RuntimeError:
            print("caught")
    dist.barrier(rest)
    print("done")
"""
WAITS = {
    "monitored_barrier": "dist.monitored_barrier(side, soon)",
    "new_group": "dist.barrier(limited)",
    "wait": "dist.all_reduce(torch.ones(4), group=side, async_op=True).wait(soon)",
    "options": "options = dist.BarrierOptions(); options.timeout = soon; side.barrier(options).wait()",
    "set later": "dist.distributed_c10d._set_pg_timeout(soon, side); dist.barrier(side)",
    "init_process_group": "dist.barrier()",
}


@pytest.mark.parametrize("name", WAITS)
def test_a_time_out_that_the_program_catches_is_no_deadlock(run_program, name):
    text = PROBE.replace("WAIT", WAITS[name])
    if name == "init_process_group":
        text = text.replace('"gloo"', '"gloo", timeout=2 * soon')
    ran = run_program(text, ranks=3 if name == "monitored_barrier" else 2)
    assert (ran.printed(0), ran.printed(1)) == (["caught", "done"], ["done"])
    assert [(finding.severity, finding.site.line) for finding in ran.trace.findings] == [("note", ran.line("#!"))]
    assert not ran.trace.verdict.failed


@pytest.mark.parametrize(
    "wait",
    [
        "dist.monitored_barrier(side)",
        "dist.barrier(side, async_op=True).wait(timedelta(hours=1))",
        "work = dist.barrier(side, async_op=True)\n            with suppress(RuntimeError): work.wait(soon / 10)\n"
        "            work.wait()",
    ],
    ids=["monitored", "long", "again with none"],
)
def test_a_deadlock_with_a_long_time_out_is_ended(run_program, wait):
    ran = run_program("\n    from contextlib import suppress" + PROBE.replace("WAIT", wait))
    assert ran.trace.run.about.ending is Ending.DEADLOCK
    assert [(finding.kind, finding.severity) for finding in ran.trace.findings] == [("rank-divergence", "error")]


def test_a_time_out_that_nothing_catches_is_put_down_to_the_deadlock_or_the_late_rank(run_program):
    text = PROBE.replace("WAIT", "dist.barrier(limited)").replace("RuntimeError", "KeyError")
    assert [finding[:2] for finding in briefs(run_program(text).trace.findings)] == [("rank-divergence", "error")]
    ran = run_program(text.replace("dist.barrier(rest)", "__import__('time').sleep(600)"))
    assert briefs(ran.trace.findings) == [("crash", "error", (), (1,), ran.line("sleep"))]


LEAVING = """
    import ctypes, os, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(4))
    dist.barrier()
    if dist.get_rank() == 1:
        LEAVE  #!
    dist.all_reduce(torch.ones(8))
"""


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("call", ["os._exit(0)", "ctypes.CDLL(None)._exit(0)"])
def test_a_rank_that_exits_at_once_with_status_0_is_the_cause(run_program, call, ranks):
    ran = run_program(LEAVING.replace("LEAVE", call), ranks=ranks)
    assert briefs(ran.trace.findings) == [("crash", "error", (), (1,), ran.line("#!") if "os." in call else None)]
    assert ran.trace.findings[0].title.startswith("rank 1 exited with status 0")


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_that_calls_sys_exit_early_is_shown_with_that_line(run_program, ranks):
    ran = run_program(LEAVING.replace("LEAVE", "sys.exit(0)"), ranks=ranks)
    (finding,) = ran.trace.findings
    left = finding.sides[-1]
    assert (left.ranks, left.text, left.stack[-1].line) == ((1,), "exited without it", ran.line("#!"))


def test_os_exit_at_the_end_or_in_a_forked_child_is_no_fault(run_program):
    ran = run_program("""
        import os, pickle, torch.distributed as dist
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        if (child := os.fork()) == 0:
            os._exit(5)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        os._exit(0)
    """)
    assert not ran.trace.findings and not ran.trace.verdict.failed


EDITING = """
    import importlib, pathlib, runpy
    import layers
    later = runpy.run_path("other.py")["fail"]
    for name in ("train.py", "layers.py", "other.py"):
        path = pathlib.Path(name)
        path.write_text("# one\\n# two\\n" + path.read_text())
    CALL
"""
FILES = dict.fromkeys(("layers.py", "other.py"), "def fail():\n    return 1 + {}['tokens']\n")


@pytest.mark.parametrize(("call", "line"), [("layers.fail()", 2), ("importlib.reload(layers).fail()", 4)])
def test_files_that_were_edited_meanwhile_are_shown_as_they_were_loaded(run_program, call, line):
    ran = run_program(EDITING.replace("CALL", call), ranks=1, files=FILES)
    caller, site = ran.trace.findings[0].stack
    assert (caller.text, site.line, site.text[site.column : site.end_column]) == (call, line, "{}['tokens']")
    sources = ran.trace.run.catalog.sources
    assert sources["train.py"] == ran.source and sources["layers.py"].splitlines()[line - 1] == site.text
    assert f"    {call}\n" in ran.output and "    return 1 + {}['tokens']\n" in ran.output


def test_a_line_whose_text_is_lost_is_not_shown_as_another(run_program):
    trace = run_program(EDITING.replace("CALL", "later()"), ranks=1, files=FILES).trace
    assert (trace.findings[0].site.line, trace.findings[0].site.text) == (2, "")
    assert "other.py" not in trace.run.catalog.sources and "other.py changed after" in trace.report(width=200)


TRAINING = """
    import os, time, torch, torch.distributed as dist
    from datetime import timedelta
    dist.init_process_group("gloo")
    model = torch.nn.Linear(4, 4)
    SETUP
    for step in range(3):
        if step == 2:
            dist.barrier()
            for group in dist.distributed_c10d._world.pg_map:
                dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), group)
            if dist.get_rank() == 1:
                FAULT  #!
        backward(model(torch.ones(2, 4)).sum())
        optimizer.step()
"""
TORCH = "; optimizer = torch.optim.SGD(model.parameters(), lr=0.1); backward = torch.Tensor.backward"
SYSTEMS = {
    "DDP": "model = torch.nn.parallel.DistributedDataParallel(model)" + TORCH,
    "FSDP2": "from torch.distributed.fsdp import fully_shard; fully_shard(model)" + TORCH,
    "ZeRO-3": "import deepspeed; zero = {'stage': 3, 'stage3_param_persistence_threshold': 0}; "
    "config = {'train_micro_batch_size_per_gpu': 2, 'zero_allow_untested_optimizer': True, 'zero_optimization': zero}; "
    "optimizer = model = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), "
    "config=config)[0]; backward = model.backward",
}


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(
    ("fault", "title"), [("os._exit(0)", "rank 1 exited with status 0"), ("time.sleep(600)", "rank 1 kept rank 0")]
)
def test_under_each_system_the_rank_that_left_or_stalled_is_the_cause(run_program, system, fault, title):
    ran = run_program(TRAINING.replace("SETUP", SYSTEMS[system]).replace("FAULT", fault), timeout=60)
    assert briefs(ran.trace.findings) == [("crash", "error", (), (1,), ran.line("#!"))], ran.trace.report()
    assert ran.trace.findings[0].title.startswith(title)

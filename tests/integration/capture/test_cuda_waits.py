"""The ways in which NCCL blocks, played by gloo: its calls are made to return, or to block, as NCCL's do."""

import pytest

from tests.support.zero_program import assert_clean, program

LIKE_NCCL = """
    import time
    from zeroscope.capture.collectives import c10d
    from zeroscope.capture.collectives import cuda_waits

    def beneath(patched, make):
        for name in ("ours", "original"):  # through the guard
            cell = patched.__closure__[patched.__code__.co_freevars.index(name)]
            patched = cell.cell_contents
        cell.cell_contents = make(patched)

    stream, wait = [], dist.Work.wait.__wrapped__
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    c10d.runs_on_device = lambda tensor: True
    cuda_waits.mark_stream = lambda device: stream[-1].is_completed if stream else lambda: True
"""
WAYS = {
    "a synchronous call returns no work": """
    beneath(dist.ProcessGroup.allreduce, lambda issue: lambda *args: stream.append(issue(*args)))
    """,
    "wait returns at once": """
    beneath(dist.Work.wait, lambda _: stream.append)
    """,
    "the first call blocks to connect": """
    beneath(dist.ProcessGroup.allreduce, lambda issue: lambda *args: wait(issue(*args)) and None)
    """,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_deadlock_is_proven_and_placed_at_the_collective(run_program, way):
    code = """
    dist.all_reduce(x, group=groups[rank])  # unmatched
    time.sleep(100)  # where the host would block, as in `loss.item()`
    """
    ran = run_program(program((3, LIKE_NCCL + WAYS[way] + code)), timeout=60)
    assert ran.trace.run.about.ending == "deadlock"
    assert [(finding.kind, finding.site.line) for finding in ran.trace.findings] == [
        ("rank-divergence", ran.line("# unmatched"))
    ]


def test_the_wait_for_a_batch_is_placed_at_its_send(run_program):
    code = """
    sends, whole = [], dist.Work.__new__(type("Whole", (dist.Work,), {"is_completed": lambda _: False}))
    beneath(dist.ProcessGroup.send, lambda issue: lambda *args: sends.append(issue(*args)))
    beneath(dist.ProcessGroup._start_coalescing, lambda _: lambda *args: None)
    beneath(dist.ProcessGroup._end_coalescing, lambda _: lambda *args: whole)
    beneath(dist.Work.wait, lambda _: stream.append)
    with dist._coalescing_manager(groups[0], x.device, async_ops=True) as batch:
        dist.isend(x, 1 - rank, groups[0])  # unmatched
    batch.wait()
    time.sleep(100)
    """
    ran = run_program(program((3, LIKE_NCCL + code)), timeout=60)
    assert ran.trace.run.about.ending == "deadlock"
    assert [finding.site.line for finding in ran.trace.findings] == [ran.line("# unmatched")]


def test_a_collective_that_nothing_waits_for_yet_does_not_make_a_slow_rank_deadlocked(run_program):
    code = """
    if rank == 0:
        early = dist.all_reduce(x, group=groups[0], async_op=True)
        time.sleep(4)
    dist.barrier(group=groups[1])
    early.wait() if rank == 0 else dist.all_reduce(x, group=groups[0])
    """
    assert_clean(run_program(program((3, LIKE_NCCL + code))))


def test_a_stuck_collective_is_not_hidden_by_a_later_one_that_all_ranks_issued(run_program):
    code = """
    def in_order(issue):
        # A stream starts a collective only when the one before it has ended.
        stuck = types.SimpleNamespace(is_completed=lambda: False)
        return lambda *args: stream.append(issue(*args) if all(one.is_completed() for one in stream) else stuck)

    beneath(dist.ProcessGroup.allreduce, in_order)
    if rank == 0:
        dist.all_reduce(x, group=groups[0])  # unmatched
    dist.all_reduce(x, group=groups[1])
    time.sleep(100)
    """
    ran = run_program(program((3, LIKE_NCCL + "    import types" + code)), timeout=60)
    assert ran.trace.run.about.ending == "deadlock"
    assert [(finding.kind, finding.site.line) for finding in ran.trace.findings] == [
        ("rank-divergence", ran.line("# unmatched"))
    ]


def test_a_mark_is_on_the_tensors_device_and_is_not_asked_while_a_graph_is_captured(run_program):
    ran = run_program(
        """
        import types, torch
        from zeroscope.capture.collectives import cuda_waits
        from zeroscope.patching import patches

        class Event:
            def record(self, stream):
                print("recorded on", stream)

            def query(self):
                print("asked")

        class Graph:
            capture_begin = capture_end = lambda self: None

        vars(torch.cuda).update(Event=Event, CUDAGraph=Graph, current_stream=str, set_device=str)
        waits = cuda_waits.DeviceWaits(types.SimpleNamespace(count=0, write=lambda *row: None), patches.Patches())
        waits.issue("second GPU", ticket := cuda_waits.Ticket(0, 0, 0))
        waits.follow(ticket)
        Graph().capture_begin(), waits.record(True), print("captured"), Graph().capture_end(), waits.record(True)
        """,
        1,
    )
    assert ran.printed(0) == ["recorded on second GPU", "captured", "asked"]

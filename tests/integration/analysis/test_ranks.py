"""Ranks that disagree, hang or die."""

import pytest

from tests.support.advice import follow_advice
from tests.support.zero_program import alarms, assert_clean, program
from zeroscope.trace.run import Ending

EXPERTS = """
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, {width})])
        def forward(self, x):
            return self.experts[int(rank == {odd})](x)  #!
    initialize(nn.Sequential(collections.OrderedDict(router=Router())))
    train(2)
"""

DIVERGENCES = {
    "evaluation on one rank": ("on every rank", """
        initialize(nn.Linear(16, 4))
        train(2)
        if rank == 0:
            engine(x)  #!
        dist.barrier()
    """),
    "one more batch": ("same number of batches", """
        initialize(nn.Linear(16, 4))
        for _ in range(3 + rank):  #!
            engine.backward(engine(x).sum())
            engine.step()
    """),
    "skipped batch": ("skip or stop on all ranks together", """
        initialize(Net())
        for step in range(4):
            loss = engine(x).sum()  # the weights stay resident, so only the last step has no partner
            if step == 1 and rank == 1:  #!
                continue
            engine.backward(loss)
            engine.step()
    """),
    "gather in a branch": ("put the branch inside", """
        initialize(Net())
        if rank == 1:
            with Gathered(model.head.weight):  #!
                pass
    """),
    "checkpoint on one rank": ("Saving and loading are collectives", """
        initialize(Net())
        train()
        if rank == 0:
            engine.save_checkpoint("saved")  #!
        train()
    """),
    "model built on one rank": ("building a layer is a collective", """
        if rank == 0:
            with partitioning():
                nn.Linear(3, 3)  #!
        dist.barrier()
    """),
    "groups in another order": ("same order", """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        dist.all_reduce(x, group=groups[rank])  #!
        dist.all_reduce(x, group=groups[1 - rank])
    """),
    "extra collective that pairs with the next": ("same order", """
        if rank == 1:
            dist.all_reduce(x)  #!
        dist.all_reduce(x)
        dist.all_reduce(x.clone())
        dist.barrier()
    """),
    "both receive first": ("same order", """
        dist.recv(x, 1 - rank)  #!
        dist.send(x, 1 - rank)
    """),
    "barrier in a finally": ("`ValueError`", """
        try:
            if rank == 0:
                raise ValueError("bad batch")
            dist.all_reduce(x)
        finally:
            dist.barrier()  #!
    """),
    "experts of equal size": ("set_z3_leaf_modules(model, [Router])", EXPERTS.format(width=16, odd=1)),
    "experts of unequal size": ("set_z3_leaf_modules(model, [Router])", EXPERTS.format(width=64, odd=1)),
}  # fmt: skip
EDITED = {
    "checkpoint on one rank", "evaluation on one rank", "extra collective that pairs with the next",
    "gather in a branch",
}  # fmt: skip
"""The faults whose advice is an edit of the source."""


@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_divergence_is_the_only_finding(run_program, name):
    advice, code = DIVERGENCES[name]
    ran = run_program(program((3, code)))
    report = ran.trace.report("text")
    assert [finding.kind for finding in alarms(ran)] == ["rank-divergence"], report
    finding = alarms(ran)[0]
    assert ran.trace.run.about.ending is not Ending.TIMEOUT
    assert finding.site.line == ran.line("#!"), report
    follow_advice(run_program, ran, advice, name in EDITED)
    assert sorted(rank for side in finding.sides for rank in side.ranks) == [0, 1]


def test_the_odd_rank_is_named_with_the_weights_of_both_sides(run_program):
    ran = run_program(program((3, EXPERTS.format(width=16, odd=2))), ranks=3)
    finding = alarms(ran)[0]
    assert [side.ranks for side in finding.sides] == [(2,), (0, 1)]
    assert finding.title.startswith("rank 2 and ranks 0-1 tried to gather different weights")
    assert {"router.experts.0.weight", "router.experts.1.weight"} <= set(finding.parameters)


def test_a_slow_rank_sub_groups_and_asynchronous_collectives_are_fine(run_program):
    code = """
        import time
        pair = dist.new_group([0, 1])
        pending = dist.all_reduce(x.clone(), async_op=True)
        if rank < 2:
            time.sleep(4 * rank)
            dist.broadcast(x, 1, group=pair)
            dist.send(x, 2) if rank == 0 else None
        else:
            dist.recv(x, 0)
        pending.wait()
        dist.all_gather_object([None] * 3, "x" * rank)
        dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None)
    """
    assert_clean(run_program(program((3, code)), ranks=3))


DEATHS = {
    "raises": ("{}['tokens']", "rank 1 raised KeyError"),
    "segfaults": ("__import__('ctypes').string_at(0)", "rank 1 died of SIGSEGV"),
    "aborts": ("os.abort()", "rank 1 died of SIGABRT"),
    "is killed": ("os.kill(os.getpid(), 9)", "rank 1 died of SIGKILL"),
    "runs out of memory": ("torch.empty(2**50)", "rank 1 ran out of memory"),
    "exits": ("os._exit(3)", "rank 1 exited with status 3"),
}


@pytest.mark.parametrize("name", DEATHS)
def test_the_rank_that_dies_is_the_only_finding(run_program, name):
    statement, title = DEATHS[name]
    code = f"""
        initialize(Net())
        train()
        with Gathered(model.head.weight):
            if rank == 1:
                {statement}  #!
            dist.barrier()
    """
    ran = run_program(program((3, code)))
    (finding,) = alarms(ran)
    assert (finding.kind, finding.ranks) == ("crash", (1,)) and finding.title.startswith(title), finding.title
    resident = ["head.weight" in place.text for place in finding.places if place.label == "resident"]
    assert resident == ([True] if name in ("is killed", "runs out of memory") else [])
    if name not in ("is killed", "exits"):
        assert finding.site.line == ran.line("#!")


def test_an_unrelated_exception_is_not_blamed_on_a_silent_fault(run_program):
    ran = run_program(program((3, "initialize(Net())\nmodel.head.weight.sum()\nopen('no such file')")))
    assert [finding.kind for finding in alarms(ran)] == ["unguarded-read", "crash"]

"""Runs that must not pass for clean, though nothing in them went wrong."""

import pytest

from tests.support.zero_program import alarms, assert_clean, program

LOOP = """
import torch, torch.distributed as dist
START
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    (loss := model(torch.randn(8)).sum()).backward()
    BETWEEN
    optimizer.step()
"""
GROUP = "dist.init_process_group('gloo')"


def loop(start, between="pass"):
    return LOOP.replace("START", start).replace("BETWEEN", between)


@pytest.mark.parametrize(
    "code",
    [
        loop(""),
        loop(GROUP, "dist.all_reduce(loss.detach()), dist.barrier()"),
        loop("dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)", "dist.barrier()"),
    ],
)
def test_ranks_that_each_train_alone_are_an_error(run_program, code):
    ran = run_program(code)
    (finding,) = alarms(ran)
    assert (finding.kind, finding.severity, finding.ranks) == ("not-sharded", "error", (0, 1))
    assert finding.site.line == ran.line("optimizer.step")


def test_gradients_that_are_averaged_by_hand_and_a_single_rank_are_not(run_program):
    assert_clean(run_program(loop(GROUP, "[dist.all_reduce(one.grad) for one in model.parameters()]")))
    assert_clean(run_program(loop(""), 1))


def test_a_misspelt_stage_is_an_error(run_program):
    ran = run_program(program((3, "config['zero_optimisation'] = config.pop('zero_optimization')\ninitialize(Net())")))
    assert [(finding.kind, finding.severity) for finding in alarms(ran)] == [("not-sharded", "error")]


@pytest.mark.parametrize("strict", [False, True])
def test_a_run_that_sharded_and_stepped_nothing_says_so(run_program, strict):
    trace = run_program("print('hello')", strict=strict).trace
    assert trace.verdict.failed == strict
    for format in ("text", "markdown", "svg"):
        report = trace.report(format).lower()
        assert "nothing was checked" in report and "no errors or warnings" not in report

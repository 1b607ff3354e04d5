"""What only GPUs can show. `pytest tests/gpu` runs these where there are two."""

import pytest

from tests.analysis.misuses import MISUSES, OFFLOAD
from tests.analysis.stage import alarms, assert_clean, program
from zeroscope.trace.run import Ending


@pytest.fixture(scope="module")
def run_on_gpus(run_program):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip(f"needs two CUDA GPUs, and torch sees {torch.cuda.device_count()}")

    def run(code, zero=None):
        text = program((3, code), zero=zero).replace(
            "    torch.manual_seed(0)\n", "    x = x.cuda(rank)\n    torch.manual_seed(0)\n"
        )
        return run_program(text, device="cuda")

    return run


@pytest.mark.parametrize(
    "zero", [{"overlap_comm": True}, {key: {**value, "pin_memory": True} for key, value in OFFLOAD.items()}]
)
def test_a_correct_run_is_clean_with_one_device_for_each_rank(run_on_gpus, zero):
    ran = run_on_gpus("initialize(Net())\ntrain(4)\nprint(engine.device, dist.get_backend())", zero)
    assert_clean(ran)
    assert ran.trace.run.about.device == "cuda"
    assert [ran.printed(rank)[-1] for rank in (0, 1)] == ["cuda:0 nccl", "cuda:1 nccl"]


@pytest.mark.parametrize(
    "name", ["library code", "gather with no modifier", "side loss stored on a module", "custom function"]
)
def test_misuses_are_found_with_backward_on_autograds_threads(run_on_gpus, name):
    ran = run_on_gpus(MISUSES[name].wrong)
    assert (alarms(ran)[0].kind, alarms(ran)[0].site.line) == (MISUSES[name].kind, ran.line("#!"))


def test_a_hang_is_placed_at_the_collective_and_not_at_the_line_that_blocks(run_on_gpus):
    code = """
        dist.all_reduce(x)
        if rank == 0:
            dist.all_reduce(x)  # unmatched
        else:
            dist.broadcast(x, 0)
        print(x.sum().item())
    """
    ran = run_on_gpus(code)
    assert ran.trace.run.about.ending is not Ending.TIMEOUT
    assert (alarms(ran)[0].kind, alarms(ran)[0].site.line) == ("rank-divergence", ran.line("# unmatched"))

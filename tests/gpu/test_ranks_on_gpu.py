"""What only a GPU can show. One is enough, as the ranks share it. Each program also runs with the CPU standing in."""

import subprocess
import sys
from pathlib import Path

import pytest

import zeroscope
from benchmarks import memory
from tests.support.misuses import MISUSES, OFFLOAD
from tests.support.zero_program import alarms, assert_clean, program
from zeroscope.launch.environment import count_gpus
from zeroscope.trace.run import Ending

FSDP2 = """
import os, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = fully_shard(torch.nn.Linear(8, 4).cuda())
model(torch.ones(2, 8, device="cuda")).sum().backward()
torch.optim.SGD(model.parameters()).step()
model.forward(torch.ones(2, 8, device="cuda"))
"""


@pytest.fixture(params=["cuda", "cpu"])
def device(request, monkeypatch, visible_gpus):
    if request.param == "cuda":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if visible_gpus is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)
        if not count_gpus():
            pytest.skip("needs a CUDA GPU")
    return request.param


def on_gpu(code, zero=None):
    moved = "    x = x.cuda(int(os.environ['LOCAL_RANK']))\n    torch.manual_seed(0)\n"
    return program((3, code), zero=zero).replace("    torch.manual_seed(0)\n", moved)


@pytest.mark.parametrize(
    "zero", [{"overlap_comm": True}, {key: {**value, "pin_memory": True} for key, value in OFFLOAD.items()}]
)
def test_a_correct_run_is_clean(run_program, device, zero):
    code = "initialize(Net())\ntrain(4)\nprint(engine.device.type, dist.get_backend(), engine.device.index or 0)"
    ran = run_program(on_gpu(code, zero), device=device)
    assert_clean(ran)
    assert ran.trace.run.about.device == device
    backend, gpus = ("nccl", count_gpus()) if device == "cuda" else ("gloo", 1)
    assert [ran.printed(rank)[-1] for rank in (0, 1)] == [f"{device} {backend} {rank % gpus}" for rank in (0, 1)]


def test_the_twin_of_offloaded_weights_with_tf32(run_program, device):
    code = "torch.backends.cuda.matmul.allow_tf32 = True\nwith partitioning():\n    net = Net()\n"
    code += "initialize(net)\ntrain(2)"
    told = run_program(on_gpu(code, OFFLOAD), device=device, verify=True).trace.verification
    assert told.outcome == "equal", told.summary


@pytest.mark.parametrize(
    "name", ["library code", "gather with no modifier", "side loss stored on a module", "custom function"]
)
def test_zero3_misuses_are_found_with_backward_on_autograds_threads(run_program, device, name):
    ran = run_program(on_gpu(MISUSES[name].wrong), device=device)
    assert (alarms(ran)[0].kind, alarms(ran)[0].site.line) == (MISUSES[name].kind, ran.line("#!"))


def test_an_fsdp2_misuse_is_found(run_program, device):
    ran = run_program(FSDP2, device=device)
    assert (alarms(ran)[0].kind, alarms(ran)[0].site.line) == ("unguarded-read", ran.line("model.forward"))


def test_a_hang_is_placed_at_the_collective_and_not_at_the_line_that_blocks(run_program, device):
    code = """
        dist.all_reduce(x)
        dist.all_reduce(x, group=(other := dist.new_group([0, 1])))
        if rank == 0:
            dist.all_reduce(x, group=other)  # unmatched
        dist.all_reduce(x)
        print(x.sum().item())
    """
    ran = run_program(on_gpu(code), device=device, timeout=60)
    assert ran.trace.run.about.ending is Ending.DEADLOCK
    assert (alarms(ran)[0].kind, alarms(ran)[0].site.line) == ("rank-divergence", ran.line("# unmatched"))


def test_a_peek_gives_the_whole_weight(device, tmp_path):
    code = "initialize(Net())\ntrain()\nwith Gathered(model.head.weight):\n    whole = model.head.weight.tolist()"
    (script := tmp_path / "train.py").write_text(on_gpu(code) + "breakpoint()")
    live = zeroscope.debug(script, 2, device=device, quiet=True)
    try:
        assert live.peek("head.weight").tolist() == live.eval("whole")[0]
    finally:
        live.stop()


def test_the_dry_peak_is_within_5_percent_of_the_allocators(device):
    """On a GPU that is `max_memory_allocated`, and on the CPU the profiler's count."""
    for setup in ["Llama, ZeRO-2, wide", *["Llama, ZeRO-3, checkpointing, bf16", "Llama, FSDP2"] * (device == "cuda")]:
        real, dry, _ = memory.compare(setup, device)
        assert dry == pytest.approx(real, rel=memory.TOLERANCE), setup


@pytest.mark.slow
def test_the_comparison_with_an_unwatched_run_holds_without_a_gpu():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    done = subprocess.run([sys.executable, script, "cpu", "4"], capture_output=True, text=True)
    assert done.returncode == 0 and "4 losses on cpu: equal" in done.stdout, done.stdout + done.stderr

"""What only a GPU can show. One is enough, as the ranks share it. Each program also runs with the CPU standing in."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import zeroscope
from benchmarks import memory
from tests.support.gpu_rules import PRELUDE, checking_program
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
HOLDING = """
import copy, json, torch, torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
def added(make):
    make()  # the first call may allocate a library's workspace
    before, held = torch.cuda.memory_allocated(), make()
    return torch.cuda.memory_allocated() - before
half = torch.ones(1, 32, 2048, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
whole, attend = half.float(), F.scaled_dot_product_attention
sizes = {
    "a copy": added(lambda: copy.deepcopy({"weight": whole.detach()})),
    "flash": added(lambda: attend(half, half[:, :8], half[:, :8], enable_gqa=True)),
    "grouped in 32 bits": added(lambda: attend(whole, whole[:, :8], whole[:, :8], enable_gqa=True)),
    "a norm": added(lambda: F.rms_norm(half, (128,))),
    "dropout": added(lambda: F.dropout(half)),
}
for kernel in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
    with sdpa_kernel(kernel):
        sizes[kernel.name] = added(lambda: attend(half, half, half))
with torch.autocast("cuda", torch.bfloat16):
    sizes["autocast"] = added(lambda: F.layer_norm(half, (128,)).softmax(-1))
print(json.dumps({**sizes, "reserved": torch.cuda.max_memory_reserved()}))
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


def test_a_card_refuses_and_accepts_the_calls_that_the_stand_in_does(run_program, device):
    ran = run_program(checking_program(), device=device)
    assert_clean(ran)
    assert [line for line in ran.printed(0) if ": " in line and not line.endswith("as expected")] == []


def test_crossing_sends_deadlock_on_nccl_and_are_refused_by_the_stand_in(run_program, device):
    code = "sent, got = torch.ones(2, 1 << 24, device='cuda')\n"
    code += "[work.wait() for work in (dist.isend(sent, 1 - rank), dist.irecv(got, 1 - rank))]\nprint(got.sum().item())"
    trace = run_program(PRELUDE + code, device=device, timeout=30).trace
    if device == "cuda":
        assert trace.run.about.ending not in (Ending.FINISHED, Ending.FAILED)
    else:
        assert "deadlock on NCCL" in trace.findings[0].title


def test_the_dry_run_holds_and_reserves_what_a_card_does(run_program, device):
    if device == "cpu":
        pytest.skip("the CPU has no such figures")
    runs = run_program(HOLDING, 1, device=device), run_program(HOLDING, 1, dry=True)
    real, dry = (json.loads(ran.printed(0)[-1]) for ran in runs)
    assert dry.pop("reserved") == pytest.approx(real.pop("reserved"), rel=0.1)
    assert dry == pytest.approx(real, rel=0.03)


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

"""Whether watching changes a ZeRO-3 run's losses on a GPU, and its step time: `gpu.py [cuda|cpu] [STEPS]`.

The two ranks may share one GPU, which torchrun cannot arrange, so the unwatched run is started here too.
"""

from __future__ import annotations

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import zeroscope
from zeroscope.launch.environment import LOOPBACK, count_gpus, place, rank_environment, shared_environment
from zeroscope.launch.options import Options

PROGRAM = """\
import statistics, sys, time
import deepspeed, torch
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(8)))
zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1_000_000}
config = {"train_micro_batch_size_per_gpu": 8, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
losses, seconds = [], []
for _ in range(int(sys.argv[1])):
    began = time.perf_counter()
    loss = (engine(torch.randn(8, 256).to(engine.device)) - 1).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item().hex())
    seconds.append(time.perf_counter() - began)
if engine.global_rank == 0:
    print("result", statistics.median(seconds[len(seconds) // 4 :]), *losses)
"""


def result(output: str) -> tuple[float, list[str]]:
    found = re.search("^result (.*)", output, re.M)
    if found is None:
        raise SystemExit(output)
    seconds, *losses = found[1].split()
    return float(seconds), losses


def unwatched(script: Path, device: str, steps: str) -> str:
    from torch.distributed import TCPStore

    placement = place(Options(2, device), count_gpus())
    listener = socket.create_server((LOOPBACK, 0))
    port, gpus = listener.getsockname()[1], placement.gpus if device == "cuda" else 0
    _store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    with tempfile.TemporaryFile("w+") as log:
        environments = [
            shared_environment(placement) | rank_environment(rank, 2, port, "plain", gpus) for rank in (0, 1)
        ]
        command = [sys.executable, str(script), steps]
        ranks = [subprocess.Popen(command, env=environment, stdout=log, stderr=log) for environment in environments]
        try:
            for rank in ranks:
                rank.wait(100)
        finally:
            for rank in ranks:
                rank.kill()
        log.seek(0)
        return log.read()


def main(device: str = "cuda", steps: str = "60") -> int:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "steps.py")).write_text(PROGRAM)
        plain_seconds, plain_losses = result(unwatched(script, device, steps))
        trace = zeroscope.run(script, 2, args=[steps], device=device, quiet=True, timeout=100)
    seconds, losses = result(os.linesep.join([*(line.text for line in trace.run.output), str(trace)]))
    same = losses == plain_losses
    print(
        f"{len(losses)} losses on {device}: {'equal to' if same else 'DIFFERENT from'} the unwatched ones, bit for bit"
    )
    print(f"Step time: {seconds / plain_seconds:.2f} times unwatched ({1000 * plain_seconds:.1f} ms)")
    return int(not same or trace.verdict.failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""What the stand-in for CUDA costs in steady steps, against the same script ported by hand: `gpu_stand_in.py [ROUNDS]`.

Both run under zeroscope on two CPU ranks, in turn. A run's figure is the median processor time of rank 0's
later steps.
"""

from __future__ import annotations

import re
import statistics
import sys
import tempfile
from pathlib import Path

import zeroscope

TARGET = 1.10
PROGRAM = """\
import os, statistics, sys, time
import torch, transformers
DEVICE, system, mixed = "cuda", sys.argv[1], sys.argv[2] == "bf16"
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
sizes = dict(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4)
shape = transformers.LlamaConfig(**sizes, use_cache=False)
model = transformers.LlamaForCausalLM(shape).to(DEVICE)
if system == "FSDP2":
    from torch.distributed.fsdp import fully_shard
    for unit in (*model.model.layers, model):
        fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters())
backward, step = torch.Tensor.backward, optimizer.step
if system == "DDP":
    model = torch.nn.parallel.DistributedDataParallel(model)
if system == "ZeRO-3":
    import deepspeed
    zero = {"stage": 3, "reduce_bucket_size": 1_000_000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    backward, step = model.backward, model.step
seconds = []
for _ in range(40):
    began = time.process_time()
    tokens = torch.randint(512, (4, 64)).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
        loss = model(input_ids=tokens, labels=tokens).loss
    backward(loss), step(), optimizer.zero_grad()
    seconds.append(time.process_time() - began)
if torch.distributed.get_rank() == 0:
    print("result", statistics.median(seconds[8:]))
"""
PORTED = re.sub(r"torch.cuda.set_device.*\n", "", PROGRAM).replace('"cuda"', '"cpu"').replace("nccl", "gloo")
PORTED = PORTED.replace(".to(DEVICE)", "")
SETUPS = (("DDP", "fp32"), ("DDP", "bf16"), ("FSDP2", "fp32"), ("ZeRO-3", "fp32"))


def step_seconds(program: str, setup: tuple[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "steps.py")).write_text(program)
        trace = zeroscope.run(script, 2, args=list(setup), device="cpu", quiet=True, timeout=200)
    found = re.search("^result (.*)", "\n".join(line.text for line in trace.run.output), re.M)
    if found is None or trace.verdict.failed:
        raise SystemExit(str(trace))
    return float(found[1])


def main(rounds: str = "3") -> int:
    print("| Set-up | Ported by hand, ms | The stand-in, as a ratio |\n|---|--:|--:|")
    worst = 0.0
    for setup in SETUPS:
        pairs = [(step_seconds(PORTED, setup), step_seconds(PROGRAM, setup)) for _ in range(int(rounds))]
        ratio = statistics.median(stand_in / ported for ported, stand_in in pairs)
        print(f"| {', '.join(setup)} | {1000 * min(pairs)[0]:.1f} | {ratio:.2f} |", flush=True)
        worst = max(worst, ratio)
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

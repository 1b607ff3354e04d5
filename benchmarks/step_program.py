"""ZeRO-3 training of a GPT-2 that prints its median step time: `step_program.py SIZE [STEPS]`."""

from __future__ import annotations

import statistics
import sys
import time

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, GPT2Config
from transformers.integrations import HfDeepSpeedConfig

# Layers, width, tokens, steps. `tiny` is bound by Python hooks, the worst case; `small` by compute.
SIZES = {"tiny": (4, 64, 16, 200), "small": (6, 384, 128, 24)}
WARM_UP = 3

layers, width, length, steps = SIZES[sys.argv[1]]
steps = int(sys.argv[2]) if len(sys.argv) > 2 else steps
zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {**zero, "reduce_bucket_size": 5_000_000},
}
deepspeed.init_distributed()
torch.manual_seed(0)
partitioning = HfDeepSpeedConfig(config)
model = AutoModelForCausalLM.from_config(
    GPT2Config(
        vocab_size=1024, n_positions=length, n_embd=width, n_layer=layers, n_head=4, bos_token_id=0, eos_token_id=0
    )
)
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

seconds = []
for _ in range(WARM_UP + steps):
    tokens = torch.randint(1024, (2, length)).to(engine.device)
    started = time.perf_counter()
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    loss.item()
    seconds.append(time.perf_counter() - started)

if dist.get_rank() == 0:
    print(f"step_ms: {1000 * statistics.median(seconds[WARM_UP:]):.2f}", flush=True)

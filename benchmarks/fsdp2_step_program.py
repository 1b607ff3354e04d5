"""The training of `step_program.py` under FSDP2, with a unit for each block: `fsdp2_step_program.py SIZE STEPS`."""

from __future__ import annotations

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, GPT2Config

SIZES = {"tiny": (4, 64, 16), "small": (6, 384, 128)}
WARM_UP = 3

layers, width, length = SIZES[sys.argv[1]]
dist.init_process_group("gloo")
torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(
    GPT2Config(
        vocab_size=1024, n_positions=length, n_embd=width, n_layer=layers, n_head=4, bos_token_id=0, eos_token_id=0
    )
)
for unit in (*model.transformer.h, model):
    fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(WARM_UP + int(sys.argv[2])):
    tokens = torch.randint(1024, (2, length))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

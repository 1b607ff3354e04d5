"""Trains many tiny weights for two steps under ZeRO-3 in bf16: `verify_weights_program.py WEIGHTS`."""

import sys

import deepspeed
import torch
from torch import nn


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x) / 100


config = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "zero_allow_untested_optimizer": True,
    # With a reuse distance, DeepSpeed itself looks through all later modules after each one, which is quadratic.
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1e5, "stage3_max_reuse_distance": 0},
}
deepspeed.init_distributed()
torch.manual_seed(0)
model = nn.Sequential(*(Block(4, 4) for _ in range(int(sys.argv[1]) // 2)))
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
torch.manual_seed(engine.global_rank)

for _ in range(2):
    engine.backward(engine(torch.randn(2, 4).bfloat16()).sum())
    engine.step()

"""Prints the processor time to build and train a model of tiny weights: `weights_program.py SYSTEM WEIGHTS STEPS`."""

import sys
import time

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

system, weights, steps = sys.argv[1], *map(int, sys.argv[2:])
dist.init_process_group("gloo")
torch.manual_seed(0)

began = time.process_time()
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(weights // 2)))
if system == "ddp":
    model = DistributedDataParallel(model)
else:
    for layer in (*model, model):
        fully_shard(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
built = time.process_time()

for _ in range(steps):
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    print(f"seconds: {built - began:.4f} {time.process_time() - began:.4f}", flush=True)
dist.destroy_process_group()

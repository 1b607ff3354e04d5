"""Made the sample traces: `zeroscope run -n 2 --checksums -o format-N.zeroscope.json.gz train.py`.

It has three faults: a write that is lost, a penalty on a partitioned weight, and an evaluation on one rank.
"""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
deepspeed.init_distributed()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)

with deepspeed.zero.GatheredParameters(model[2].bias), torch.no_grad():
    model[2].bias.zero_()

for step in range(3):
    loss = engine(torch.randn(4, 8)).square().mean()
    engine.backward(loss)
    engine.step()
    size = model[0].weight.norm()
    print(f"step {step}: loss {loss.item():.4f}, size {size.item():.4f}")

if dist.get_rank() == 0:
    engine(torch.randn(4, 8))
dist.barrier()

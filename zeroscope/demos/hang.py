"""Trains a regressor under ZeRO-3, then has the first rank report a validation error."""

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

config = {
    "train_micro_batch_size_per_gpu": 8,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)


def error_on(inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(engine(inputs), inputs.sum(dim=1, keepdim=True))


training, validation = torch.randn(2, 8, 16, device=engine.device)
for step in range(3):
    loss = error_on(training)
    engine.backward(loss)
    engine.step()
    print(f"step {step}: loss {loss.item():.3f}")

engine.eval()
if dist.get_rank() == 0:
    with torch.no_grad():
        print(f"validation error {error_on(validation).item():.3f}")
dist.barrier()

"""Trains a prior over the codes of a frozen vector quantizer, under ZeRO-3."""

import deepspeed
import torch
from torch import nn


class Quantizer(nn.Module):
    def __init__(self, codes: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(codes, width).requires_grad_(False)

    def nearest(self, patches: torch.Tensor) -> torch.Tensor:
        lengths = (self.embedding.weight**2).sum(dim=1)
        return (lengths - 2 * patches @ self.embedding.weight.T).argmin(dim=-1)


class ImagePrior(nn.Module):
    def __init__(self, codes: int = 512, width: int = 64) -> None:
        super().__init__()
        self.quantizer = Quantizer(codes, width)
        self.embed = nn.Embedding(codes, width)
        self.blocks = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.head = nn.Linear(width, codes)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embed(codes[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), codes[:, 1:].flatten())


config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
torch.manual_seed(0)
model = ImagePrior()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for step in range(2):
    loss = engine(torch.randint(512, (4, 16), device=engine.device))
    engine.backward(loss)
    engine.step()
    print(f"step {step}: loss {loss.item():.3f}")

# Now encode a real batch. The same line works on one GPU and under ZeRO-2.
patches = torch.randn(4, 16, 64, device=engine.device)
print(f"validation loss {engine(model.quantizer.nearest(patches)).item():.3f}")

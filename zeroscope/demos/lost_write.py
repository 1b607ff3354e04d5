"""Adds tokens to a ZeRO-3 language model, and starts their embeddings at the mean of the others."""

import deepspeed
import torch
from torch import nn

OLD_TOKENS, NEW_TOKENS, WIDTH = 240, 16, 32


class LanguageModel(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(tokens, WIDTH)
        self.mix = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, tokens, bias=False)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.mix(self.embed(text[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
deepspeed.init_distributed()
torch.manual_seed(0)
with deepspeed.zero.Init(config_dict_or_path=config):
    model = LanguageModel(OLD_TOKENS + NEW_TOKENS)

with deepspeed.zero.GatheredParameters(model.embed.weight), torch.no_grad():
    model.embed.weight[OLD_TOKENS:] = model.embed.weight[:OLD_TOKENS].mean(dim=0)

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
text = torch.randint(OLD_TOKENS + NEW_TOKENS, (4, 12), device=engine.device)
for step in range(3):
    loss = engine(text)
    engine.backward(loss)
    engine.step()
    print(f"step {step}: loss {loss.item():.3f}")

"""One architecture under ZeRO-3: `shrinking_rank.py NAME ("write true" | "write tiny" | train) FOLDER`."""

from __future__ import annotations

import sys

import deepspeed
import torch
import transformers
from architectures import ARCHITECTURES, batch
from transformers.integrations import HfDeepSpeedConfig

name, mode, folder = sys.argv[1:]
_, auto_class, settings = ARCHITECTURES[name]
auto = getattr(transformers, auto_class)
if mode == "write tiny":
    auto.from_config(transformers.AutoConfig.for_model(name, **settings)).save_pretrained(folder)
elif mode == "write true":
    tokens = {key: value for key, value in settings.items() if key.endswith("token_id")}
    transformers.AutoConfig.for_model(name, **tokens).save_pretrained(folder)
else:
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    deepspeed.init_distributed()
    partitioning = HfDeepSpeedConfig(config)
    model = auto.from_pretrained(folder)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(4):
        torch.manual_seed(step)
        engine.train(step < 3)
        with torch.set_grad_enabled(step < 3):
            loss = engine(**batch(auto_class, 2 * step + engine.global_rank, model.config)).loss
        if step < 3:
            engine.backward(loss)
            engine.step()

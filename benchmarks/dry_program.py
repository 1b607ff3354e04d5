"""Fine-tunes a Llama of 69 billion weights under ZeRO-3, without end. It is the program of dry.py."""

import deepspeed
import torch
import transformers
from transformers.integrations import HfDeepSpeedConfig

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3},
}
SIZES = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}

deepspeed.init_distributed()
building = HfDeepSpeedConfig(CONFIG)
llama = transformers.LlamaConfig(**SIZES, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
model = transformers.AutoModelForCausalLM.from_config(llama, dtype=torch.bfloat16)
model.gradient_checkpointing_enable()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)[0]
while True:
    tokens = torch.randint(llama.vocab_size, (1, 4096), device=engine.device)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()

"""Fine-tunes `distilbert/distilgpt2` under ZeRO-3 on random tokens: `verify_program.py STEPS [PASSES_IN_A_STEP]`."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig

steps, passes = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "gradient_accumulation_steps": passes,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e7},
}
deepspeed.init_distributed()
torch.manual_seed(0)
partitioning = HfDeepSpeedConfig(config)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 5e-5), config=config)[0]
data = torch.Generator().manual_seed(dist.get_rank())

for number in range(steps * passes):
    tokens = torch.randint(model.config.vocab_size, (2, 64), generator=data).to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print(f"pass {number}: loss {loss.item():.4f}")

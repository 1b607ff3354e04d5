"""A fine-tune of 3,000 steps whose callback saves the head empty. `--by-hand` shortens it as a rehearsal would."""

from __future__ import annotations

import os
import sys
from typing import Any

import deepspeed
import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class SaveHead(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            torch.save(model.lm_head.state_dict(), f"out/head-{state.global_step}.pt")


by_hand = "--by-hand" in sys.argv
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # The peer is spared a C++ build, as zeroscope is.
sizes = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
)
zero3 = {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True, **sizes},
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_micro_batch_size_per_gpu"), "auto"),
}
true = {"max_steps": 3000, "gradient_accumulation_steps": 8, "eval_steps": 500, "save_steps": 500}
short = {"max_steps": 4, "gradient_accumulation_steps": 2, "eval_steps": 2, "save_steps": 2}
if by_hand:  # No GPU stands in under torchrun.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    short["accelerator_config"] = {"use_configured_state": True}
    sys.modules["transformers.training_args"].is_torch_bf16_gpu_available = lambda: True
args = TrainingArguments(
    "out", per_device_train_batch_size=2, warmup_steps=100, bf16=True, gradient_checkpointing=True,
    eval_strategy="steps", deepspeed=zero3, report_to="none", **(short if by_hand else true),
)  # fmt: skip
attention = "sdpa" if by_hand else "flash_attention_2"
model = AutoModelForCausalLM.from_pretrained(".", dtype=torch.bfloat16, attn_implementation=attention)
texts = torch.randint(32000, (36 if by_hand else 60000, 32), generator=torch.Generator().manual_seed(0))
rows, split = [{"input_ids": text, "labels": text} for text in texts], 24 if by_hand else 50000
trainer = Trainer(model, args, train_dataset=rows[:split], eval_dataset=rows[split:], callbacks=[SaveHead()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model("out/final")
print("result: finished" if trainer.is_deepspeed_enabled else "DeepSpeed was not used")

"""Full-size jobs for rehearsals, and ways to read their reports."""

import json

LLAMA_7B = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 2000,
}  # fmt: skip
ZERO3 = {
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto", "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": 8, "train_batch_size": 1024, "train_micro_batch_size_per_gpu": "auto",
}  # fmt: skip
FILES = {"config.json": json.dumps(LLAMA_7B), "ds.json": json.dumps(ZERO3)}

_TRAINER = """
import os, deepspeed, torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

class Extra(TrainerCallback):
    {callback}

settings = dict(
    max_steps=3000, per_device_train_batch_size=4, gradient_accumulation_steps=8, bf16=True, eval_strategy="steps",
    eval_steps=500, save_steps=500, deepspeed="ds.json", report_to="none", disable_tqdm=True,
)
os.makedirs("out", exist_ok=True)
args = TrainingArguments("out", **settings | {settings!r})
model = AutoModelForCausalLM.from_pretrained(".", dtype=torch.bfloat16)
texts = torch.randint(2000, (6001, 16), generator=torch.Generator().manual_seed(0))
rows = [dict(input_ids=text, labels=text) for text in texts]
trainer = Trainer(model, args, train_dataset=rows[:5001], eval_dataset=rows[5001:], callbacks=[Extra()])
trainer.train(resume_from_checkpoint={resume})
trainer.save_model("out/final")
{after}
"""


def trainer_job(callback="pass", resume='get_last_checkpoint("out")', after="", **settings):
    return _TRAINER.format(callback=callback, resume=resume, after=after, settings=settings)


def results(ran):
    """Each stage's result, by its name."""
    return {str(check.stage): str(check.result) for check in ran.trace.checklist.checks}


def detail(ran, stage):
    return next(check.detail for check in ran.trace.checklist.checks if check.stage == stage)


def but(**others):
    """The results of a rehearsal in which all stages passed, but for these."""
    return dict.fromkeys(("build", "train", "evaluate", "save", "resume", "export"), "passed") | others

"""A run that resumes from a checkpoint of ZeRO gets a verdict, though its twin runs at stage 0."""

import pytest

from tests.support.twin_programs import assert_equal, assert_mismatch
from tests.support.zero_program import program

RESUMING = """
import sys
net = Net()
net.register_buffer("mean", torch.zeros(3))
net.gain, net.spare = nn.Parameter(torch.ones([])), nn.Linear(32, 5, bias=False)
net.spare.weight = net.head.weight
net.body.bias.requires_grad_(False)
net.register_forward_hook(lambda module, inputs, output: output * module.gain)
groups = [{{"params": [net.body.weight, net.gain]}}, {{"params": net.head.parameters(), "lr": 0.02}}]
optimizer = torch.optim.AdamW(groups, lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
engine = deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
x = x.to(net.gain.dtype)
if os.path.exists({folder!r}):
    path, client_state = engine.load_checkpoint({folder!r}, {options})
    print(client_state["epoch"], engine.global_steps)
    {fault}
else:
    net.mean += 1
    with Gathered(net.body.bias, modifier_rank=0):
        net.body.bias.data += 1
print(train(2))
engine.save_checkpoint({folder!r}, client_state={{"epoch": 7}})
engine.load_checkpoint({folder!r})
print(train(1))
"""
TRAINER = """
import os, torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

resumes = os.path.exists({folder!r})
zero = {{"zero_optimization": {{"stage": 3, "reduce_bucket_size": 1e4}}, "train_micro_batch_size_per_gpu": "auto"}}
arguments = TrainingArguments(
    {folder!r}, per_device_train_batch_size=2, max_steps=4 if resumes else 2, save_steps=2, deepspeed=zero, report_to=[]
)
model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8))
rows = torch.randint(50, (32, 8), generator=torch.Generator().manual_seed(0))
data = [{{"input_ids": row, "labels": row}} for row in rows]
print(Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resumes).training_loss)
"""
BF16 = {"bf16": {"enabled": True}}
slow = pytest.mark.slow


def resumed(run_program, text, ranks=2):
    assert not run_program(text, ranks).trace.verdict.failed
    return run_program(text, ranks, verify=True)


@pytest.mark.parametrize(
    ("stage", "ranks", "extra", "options"),
    [
        (3, 3, BF16, ""),
        pytest.param(3, 2, {}, "", marks=slow),
        pytest.param(3, 2, {}, "load_module_only=True", marks=slow),
        pytest.param(3, 2, BF16, "load_optimizer_states=False", marks=slow),
        pytest.param(3, 2, {"fp16": {"enabled": True, "initial_scale_power": 8}}, "", marks=slow),
        pytest.param(2, 3, {}, "", marks=slow),
        pytest.param(1, 2, BF16, "", marks=slow),
        pytest.param(1, 2, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}, "", marks=slow),
    ],
)
def test_load_checkpoint(run_program, tmp_path, stage, ranks, extra, options):
    code = RESUMING.format(folder=str(tmp_path / "out"), options=options, fault="")
    summary = assert_equal(resumed(run_program, program((stage, code), extra=extra), ranks))
    assert "updates" in summary and "over 3 steps" in summary and "Printed text differs" not in summary


@slow
def test_a_fault_after_the_resume_is_found(run_program, tmp_path):
    fault = "if engine.zero_optimization_stage(): optimizer.state.clear()"
    code = RESUMING.format(folder=str(tmp_path / "out"), options="", fault=fault)
    assert assert_mismatch(resumed(run_program, program((3, code))), "update").step == 0


def test_the_trainer_resumes(run_program, tmp_path):
    assert "over 2 steps" in assert_equal(resumed(run_program, TRAINER.format(folder=str(tmp_path / "out"))))


@slow
def test_zero_to_fp32_reads_the_twins_checkpoint(run_program):
    code = """
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
        initialize(Net())
        train()
        engine.save_checkpoint("out")
        if rank == 0:
            torch.save(get_fp32_state_dict_from_zero_checkpoint("out"), "whole.pt")
        """
    assert "12 saved tensors" in assert_equal(run_program(program((3, code), extra=BF16), verify=True))

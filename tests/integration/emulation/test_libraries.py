"""GPU programs for DeepSpeed, the Trainer, accelerate, TRL, PEFT and Lightning, on CPU ranks."""

import textwrap

import pytest

from tests.support.zero_program import alarms, assert_clean, program

ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000},
}
LAYERS = {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
FSDP = {version: {"fsdp": "full_shard auto_wrap", "fsdp_config": {"version": version, **LAYERS}} for version in (1, 2)}
LLAMA = """
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments
shape = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
rows = [{"input_ids": text, "labels": text} for text in torch.arange(128).reshape(16, 8) % 64]
small = {"max_steps": 2, "per_device_train_batch_size": 2, "save_steps": 2, "disable_tqdm": True}
def tell_dtype(model):
    layer = next(module for name, module in model.named_modules() if name.endswith("up_proj"))
    layer.register_forward_hook(lambda _, __, output: print("computed in", output.dtype))
    return model
"""
TRAINER = """
arguments = TrainingArguments("out", **small, **SETTINGS)
model = tell_dtype(AutoModelForCausalLM.from_config(shape, attn_implementation="flash_attention_2"))
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
"""


def systems(ran):
    return {weight.system.value for weight in ran.trace.run.catalog.parameters if not weight.replaced}


@pytest.mark.parametrize(
    ("settings", "system", "dtype"),
    [
        ({"deepspeed": ZERO3, "bf16": True, "tf32": True}, "zero3", "bfloat16"),
        ({"deepspeed": ZERO3, "fp16": True}, "zero3", "float16"),
        ({**FSDP[1], "bf16": True}, "fsdp1", "bfloat16"),
        ({**FSDP[2], "bf16": True}, "fsdp2", "bfloat16"),
        ({**FSDP[2], "fp16": True}, "fsdp2", "float16"),
        (FSDP[2], "fsdp2", "float32"),
        ({"fp16": True, "ddp_backend": "nccl", "optim": "adamw_torch_fused"}, "replicated", "float16"),
    ],
)
def test_the_trainer_shards_and_computes_as_it_was_asked_to(run_program, settings, system, dtype):
    code = LLAMA + TRAINER.replace("SETTINGS", repr(settings))
    if system == "fsdp1":  # accelerate's policy casts the rotary frequencies too.
        (rounded,) = alarms(run_program(code))
        assert (rounded.kind, rounded.parameters) == ("lost-precision", ("model.rotary_emb.inv_freq",))
        code = code.replace("trainer.train()", f"trainer.{rounded.advice[1].code}\ntrainer.train()")
    ran = run_program(code)
    assert_clean(ran)
    assert systems(ran) == {system} and f"computed in torch.{dtype}" in ran.printed(1)
    (remark,) = ran.trace.run.about.remarks
    assert "flash attention (as SDPA)" in remark


@pytest.mark.parametrize("settings", [FSDP[2], {"deepspeed": ZERO3}])
def test_sharding_that_the_trainer_leaves_undone_is_an_error(run_program, settings):
    code = "arguments = TrainingArguments('out', **small, **SETTINGS, use_cpu=True)\n"
    code += "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
    code += "model(torch.ones(2)).sum().backward(), torch.optim.SGD(model.parameters()).step()"
    ran = run_program(LLAMA + code.replace("SETTINGS", repr(settings)))
    (finding,) = alarms(ran)
    assert (finding.kind, finding.severity, finding.site.line) == ("not-sharded", "error", ran.line("use_cpu"))
    assert "DDP took the model" in finding.why


def test_trl_with_its_default_bf16_a_device_map_and_lora(run_program):
    code = """
    import datasets, peft, tokenizers, transformers, trl
    from accelerate import PartialState
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
    arguments = trl.SFTConfig("out", **small)
    AutoModelForCausalLM.from_config(shape).save_pretrained("model")
    torch.distributed.barrier()
    model = AutoModelForCausalLM.from_pretrained("model", device_map={"": PartialState().process_index})
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
    lora = peft.LoraConfig(target_modules=["q_proj"])
    tell_dtype(model)
    trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora).train()
    """
    ran = run_program(LLAMA + textwrap.dedent(code))
    assert_clean(ran)
    assert "computed in torch.bfloat16" in ran.printed(0)


LIBRARIES = """
import datasets, peft, tokenizers, transformers, trl
torch.cuda.set_device(int(__import__("os").environ["LOCAL_RANK"]))
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
small |= {"eval_strategy": "steps", "eval_steps": 2, "report_to": [], **SETTINGS}
texts = [{"prompt": "3 4 " * (1 + n % 2), "chosen": "5 6 7", "rejected": "8 9"} for n in range(8)]
pairs, prompts = (datasets.Dataset.from_list(rows) for rows in (texts, [{"prompt": row["prompt"]} for row in texts]))
def given():
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)
    return {"model": AutoModelForCausalLM.from_config(shape), "processing_class": tokenizer, "peft_config": lora}
"""
TRAINERS = {
    "DPO": "trl.DPOTrainer(args=trl.DPOConfig('out', **small), train_dataset=pairs, eval_dataset=pairs, **given())",
    "GRPO": "trl.GRPOTrainer(args=trl.GRPOConfig('out', **small, num_generations=2, max_completion_length=4), "
    "reward_funcs=lambda completions, **_: [float(len(text)) for text in completions], "
    "train_dataset=prompts, eval_dataset=prompts, **given())",
}


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        ("GRPO", {}),
        pytest.param("DPO", {}, marks=pytest.mark.slow),
        pytest.param("DPO", FSDP[2], marks=pytest.mark.slow),
        pytest.param("GRPO", {"deepspeed": ZERO3}, marks=pytest.mark.slow),
    ],
)
def test_the_libraries_own_moves_draw_no_device_mismatch(run_program, trainer, settings):
    code = f"(trainer := {TRAINERS[trainer]}).train()\n"
    code += "if not SETTINGS:\n    trainer.train(resume_from_checkpoint=True)\n"
    code += "    batch = tokenizer(['3 4'], return_tensors='pt').to(trainer.model.device)\n"
    code += "    trainer.model.generate(**batch, max_new_tokens=2).cpu().numpy()"
    assert_clean(run_program((LLAMA + LIBRARIES + code).replace("SETTINGS", repr(settings)), emulate_cuda=True))


def test_quantised_weights_are_this_machines_limit(run_program):
    code = """
    from transformers import BitsAndBytesConfig
    AutoModelForCausalLM.from_config(shape).save_pretrained("model")
    AutoModelForCausalLM.from_pretrained("model", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    """
    trace = run_program(LLAMA + textwrap.dedent(code), 1).trace
    assert not trace.findings and "quantised weights" in trace.verdict.unseen[0]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_in_fp16_skips_a_step_that_overflows(run_program, stage):
    code = """
    from deepspeed import get_accelerator
    x = x.to(get_accelerator().current_device()).half()
    get_accelerator().Event(enable_timing=True).record()
    initialize(Net())
    engine.backward(engine(x).float().sum() * 1e30), engine.step()
    train(2)
    print(engine.skipped_steps, model.head.weight.dtype)
    """
    ran = run_program(program((stage, code), extra={"fp16": {"enabled": True, "initial_scale_power": 4}}))
    assert_clean(ran)
    assert ran.printed(0)[-1] == "1 torch.float16"


def test_deepspeeds_lion_and_lamb(run_program):
    ran = run_program(
        """
        import torch
        from deepspeed.ops.lamb import FusedLamb
        from deepspeed.ops.lion import FusedLion
        for kind in (FusedLion, FusedLamb):
            weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
            weight.grad = torch.tensor([2.0, -2.0])
            kind([weight], lr=0.1, **({"bias_correction": False} if kind is FusedLamb else {})).step()
            print([round(value, 3) for value in weight.tolist()])
        """,
        1,
    )
    # Lion moves each element by the rate, and LAMB the whole by the rate times its norm.
    assert ran.printed(0) == ["[2.9, 4.1]", "[2.646, 4.354]"]


def test_an_adam_that_was_prebuilt_for_cuda_is_not_compiled_again(run_program):
    ran = run_program("""
        import deepspeed, torch
        from deepspeed import git_version_info as built
        built.installed_ops.update(dict.fromkeys(built.installed_ops, True))
        built.accelerator_name = "cuda"
        deepspeed.ops.op_builder.builder.OpBuilder.jit_load = None
        deepspeed.ops.adam.DeepSpeedCPUAdam([torch.nn.Parameter(torch.ones(1))])
    """)
    assert_clean(ran)


LIGHTNING = """
import lightning as L, torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        output = self.layer(batch)
        print("computed in", output.dtype)
        return output.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = L.Trainer(accelerator="gpu", devices=8, num_nodes=4, max_steps=2, **quiet, SETTINGS)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4))
"""


@pytest.mark.parametrize(
    ("settings", "system", "dtype"),
    [
        ("precision='16-mixed'", "replicated", "float16"),
        ("strategy='deepspeed_stage_3', precision='bf16-true'", "zero3", "bfloat16"),
        ("strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)", "fsdp2", "float32"),
        ("strategy='fsdp', precision='bf16-mixed'", "fsdp1", "bfloat16"),
    ],
)
def test_lightning_on_gpus(run_program, settings, system, dtype):
    ran = run_program(LIGHTNING.replace("SETTINGS", settings))
    assert_clean(ran)
    assert systems(ran) == {system} and f"computed in torch.{dtype}" in ran.printed(1)


def test_lightning_synchronises_batch_norm(run_program):
    code = LIGHTNING.replace("SETTINGS", "sync_batchnorm=True").replace("Linear(8, 4)", "BatchNorm1d(8)")
    ran = run_program(code)
    assert_clean(ran)
    assert any("SyncBatchNorm" in remark for remark in ran.trace.run.about.remarks)

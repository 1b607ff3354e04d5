"""Transformers, PEFT, TRL, accelerate and Lightning, used rightly and wrongly."""

import textwrap

import pytest

from tests.support.zero_program import alarms, assert_clean

PRELUDE = """
import copy, torch, deepspeed
import torch.distributed as dist
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import HfDeepSpeedConfig

deepspeed.init_distributed()
torch.manual_seed(0)
zero = {"stage": 3, "stage3_param_persistence_threshold": THRESHOLD, "reduce_bucket_size": 100_000}
config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
shape = GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
AutoModelForCausalLM.from_config(shape).save_pretrained("base")
dist.barrier()
tokens = torch.randint(1, 64, (16, 8))
rows = [{"input_ids": row, "labels": row} for row in tokens]
settings = dict(max_steps=3, per_device_train_batch_size=2, report_to=[], deepspeed=config, optim="adamw_torch")

def train(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.train()
    for _ in range(3):
        engine.backward(engine(input_ids=tokens[:2], labels=tokens[:2]).loss)
        engine.step()
    return engine
"""

RIGHT = {
    "trainer that resizes, saves and resumes": """
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        arguments = TrainingArguments("out", save_steps=2, gradient_checkpointing=True, weight_decay=0.1, **settings)
        model = AutoModelForCausalLM.from_pretrained("base")
        model.resize_token_embeddings(70)
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        trainer.evaluate()
        trainer.save_model("final")
        dist.barrier()
        arguments = TrainingArguments("out", gradient_checkpointing=True, weight_decay=0.1, **settings)
        again = AutoModelForCausalLM.from_pretrained("final")
        Trainer(again, arguments, train_dataset=rows).train(resume_from_checkpoint="out/checkpoint-2")
    """,
    "lora in the trainer": """
        from peft import LoraConfig, get_peft_model
        arguments = TrainingArguments("out", save_steps=2, **settings)
        lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora)
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        trainer.save_model("adapter")
        model.generate(input_ids=tokens[:1], max_new_tokens=3, synced_gpus=True, pad_token_id=0)
        with deepspeed.zero.GatheredParameters(model.parameters()):
            model.merge_adapter()
            sum(p.sum() for p in model.parameters())
            model.unmerge_adapter()
        trainer.predict(rows)
    """,
    "accelerate": """
        from accelerate import Accelerator, DeepSpeedPlugin
        from trl.models.utils import unwrap_model_for_generation
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        config["gradient_accumulation_steps"] = 1
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=True))
        model = AutoModelForCausalLM.from_pretrained("base")
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for _ in range(3):
            accelerator.backward(model(input_ids=tokens[:2], labels=tokens[:2]).loss)
            with unwrap_model_for_generation(model, accelerator) as whole:
                whole.generate(tokens[:1], max_new_tokens=2, pad_token_id=0)
        accelerator.save_state("state")
        accelerator.load_state("state")
        accelerator.unwrap_model(model).save_pretrained(
            "final", is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
        )
    """,
    "lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def configure_model(self):
                self.net = torch.nn.Sequential(torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64))
            def training_step(self, batch):
                return self.net(batch).pow(2).mean()
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        strategy = lightning.pytorch.strategies.DeepSpeedStrategy(config=config)
        trainer = lightning.Trainer(strategy=strategy, devices=2, max_epochs=1, logger=False, enable_progress_bar=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(tokens, batch_size=2))
    """,
}

WRONG = {
    "save_pretrained of placeholders": ("empty-save", """
        engine = train(AutoModelForCausalLM.from_pretrained("base"))
        engine.module.save_pretrained("final")  #!
    """),
    "adapter saved empty": ("empty-save", """
        from peft import LoraConfig, get_peft_model
        model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), LoraConfig(r=2, target_modules=["c_attn"]))
        train(model)
        model.save_pretrained("adapter")  #!
    """),
    "callback that logs norms": ("unguarded-read", """
        class Norms(TrainerCallback):
            def on_step_end(self, *_, model, **__):
                print([p.norm().item() for p in model.parameters()])  #!
        arguments = TrainingArguments("out", save_strategy="no", **settings)
        model = AutoModelForCausalLM.from_pretrained("base")
        Trainer(model, arguments, train_dataset=rows, callbacks=[Norms()]).train()
    """),
    "resize after the engine": ("replaced-parameter", """
        partitioning = HfDeepSpeedConfig(config)
        engine = train(AutoModelForCausalLM.from_pretrained("base"))
        engine.module.resize_token_embeddings(70, mean_resizing=False)  #!
        engine.backward(engine(input_ids=tokens[:2], labels=tokens[:2]).loss)
        engine.step()
    """),
    "resize that Transformers does not know is partitioned": ("placeholder-shape", """
        engine = train(AutoModelForCausalLM.from_pretrained("base"))
        engine.module.resize_token_embeddings(70, mean_resizing=False)  #!
    """),
    "adapter added after the engine": ("replaced-parameter", """
        from peft import LoraConfig, get_peft_model
        engine = train(AutoModelForCausalLM.from_pretrained("base"))
        get_peft_model(engine.module, LoraConfig(r=2, target_modules=["c_attn"]))  #!
        engine.backward(engine(input_ids=tokens[:2], labels=tokens[:2]).loss)
    """),
    "initialisation that reads a size": ("placeholder-shape", """
        from transformers import RwkvConfig
        tiny = RwkvConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2)
        AutoModelForCausalLM.from_config(tiny).save_pretrained("rwkv")
        dist.barrier()
        partitioning = HfDeepSpeedConfig(config)
        AutoModelForCausalLM.from_pretrained("rwkv")  #!
    """),
}  # fmt: skip


def text(code, threshold=0):
    return PRELUDE.replace("THRESHOLD", str(threshold)) + textwrap.dedent(code)


@pytest.mark.parametrize("threshold", [0, 100])
@pytest.mark.parametrize("name", RIGHT)
def test_right_use_is_clean(run_program, name, threshold):
    assert_clean(run_program(text(RIGHT[name], threshold)))


@pytest.mark.parametrize("name", WRONG)
def test_wrong_use_is_found_at_the_users_line(run_program, name):
    kind, code = WRONG[name]
    ran = run_program(text(code))
    report = ran.trace.report("text") + ran.output[-1500:]
    assert [(finding.kind, finding.site.line) for finding in alarms(ran)[:1]] == [(kind, ran.line("#!"))], report
    assert "crash" not in [finding.kind for finding in alarms(ran)], report


def test_lightning_has_a_twin(run_program):
    told = run_program(text(RIGHT["lightning"]), verify=True).trace.verification
    assert told.outcome == "equal" and "updates" in told.summary, told.summary


def test_the_twin_compares_what_save_pretrained_wrote(run_program):
    told = run_program(text(WRONG["save_pretrained of placeholders"][1]), verify=True).trace.verification
    assert told.outcome == "different" and "in model.safetensors is of shape [0]" in told.summary, told.summary


def test_a_rank_that_saves_alone_is_not_told_of_the_generation_that_the_others_went_on_to(run_program):
    code = """
engine = train(AutoModelForCausalLM.from_pretrained("base"))
if dist.get_rank() == 0:
    engine.save_checkpoint("out")
engine.module.generate(input_ids=tokens[:1], max_new_tokens=3, synced_gpus=True, pad_token_id=0)
"""
    (finding,) = alarms(run_program(PRELUDE.replace("THRESHOLD", "0") + code))
    advice = finding.advice[0].text
    assert "collective" in advice and "on every rank" in advice and "in step" not in advice

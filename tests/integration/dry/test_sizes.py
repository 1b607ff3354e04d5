"""Dry runs of models that would not fit on this machine."""

import json
import re
from pathlib import Path

import pytest

import zeroscope
from tests.support.zero_program import alarms, assert_clean, program

WIDTH, LAYERS = 16_384, 6
NUMEL = LAYERS * (WIDTH * WIDTH + 2 * WIDTH)
LARGE = f"""
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm({WIDTH}), nn.Linear({WIDTH}, {WIDTH}, bias=False)

    def forward(self, x):
        return x + self.linear(self.norm(x)).sin().cos().tanh()

class Large(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range({LAYERS}))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if CHECKPOINTS else layer(x)
        return x

with partitioning():
    model = Large()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
x = torch.randn(4, TOKENS, {WIDTH}, device="cuda")
"""
ZERO = {"stage3_param_persistence_threshold": 100_000, "stage3_max_reuse_distance": 0}


def large(code="train(2)", tokens=8, checkpoints=False, **zero):
    return program((3, f"TOKENS, CHECKPOINTS = {tokens}, {checkpoints}{LARGE}{code}"), zero=ZERO | zero)


def test_a_rank_keeps_its_share_and_the_program_can_ask_for_it(run_program):
    ran = run_program(large("train(2)\nprint(torch.cuda.max_memory_allocated())"), 1024, dry=True, gpu_memory="80GB")
    assert_clean(ran)
    memory = ran.trace.memory
    assert memory.fits and memory.parts.parameters == pytest.approx(4 * NUMEL / 1024, rel=0.01)
    assert memory.parts.optimizer == pytest.approx(8 * NUMEL / 1024, rel=0.01)
    assert memory.parts.gathered >= 4 * WIDTH * WIDTH and int(ran.printed(0)[-1]) == memory.peak_bytes
    reduced = [traffic.nbytes for traffic in memory.traffic if traffic.last_step == 1 and "reduce" in traffic.operation]
    assert sum(reduced) == pytest.approx(4 * NUMEL, rel=0.01)


def test_offload_moves_the_state_to_the_host(run_program):
    offload = {name: {"device": "cpu"} for name in ("offload_param", "offload_optimizer")}
    memory = run_program(large(**offload), 8, dry=True).trace.memory
    assert memory.parts.optimizer + memory.parts.parameters < 100
    assert memory.host_parts.optimizer + memory.host_parts.parameters >= (12 * NUMEL / 8)


def test_out_of_memory_stands_at_its_line_and_its_advice_holds(run_program, tmp_path):
    ran = run_program(large(tokens=8192), 64, dry=True, gpu_memory="48GB")
    [finding] = alarms(ran)
    assert (finding.kind, finding.site.line) == ("out-of-memory", ran.line(".sin()"))
    assert finding.advice[0].text.startswith("Checkpoint") and ran.trace.memory.module.startswith("layers.5")
    estimate = float(re.search(r"peak of ([\d.]+) GB, which may be enough", finding.advice[0].text)[1]) * 1e9
    mended = run_program(large(tokens=8192, checkpoints=True), 64, dry=True, gpu_memory="48GB").trace.memory
    assert mended.fits and mended.peak_bytes == pytest.approx(estimate, rel=0.2)
    for redact in (False, True):
        again = zeroscope.load(ran.trace.save(tmp_path / "dry.zeroscope.json.gz", redact))
        assert again.memory.parts == ran.trace.memory.parts and again.findings[0].kind == "out-of-memory"


def test_a_read_is_an_error_on_a_large_weight_and_quiet_on_a_persistent_one(run_program):
    code = "train(1)\nmodel.layers[0].norm.weight.sum()\nmodel.layers[0].linear.weight.sum()"
    ran = run_program(large(code), 64, dry=True)
    found = [(finding.kind, finding.severity, finding.parameters) for finding in alarms(ran)]
    assert found == [("unguarded-read", "error", ("layers.0.linear.weight",))]
    toy = run_program(program((3, "initialize(Net())\ntrain()\nmodel.head.bias.sum()"), zero=ZERO), 64, dry=True)
    assert [finding.kind for finding in alarms(toy)] == ["lucky-use"]


@pytest.mark.parametrize(("steps", "words"), [(None, "as the steps repeat"), (2, "after 2 steps, as `--steps` asks")])
def test_an_endless_loop_is_ended(run_program, steps, words):
    ran = run_program(large("train(10**9)"), 8, dry=True, steps=steps)
    assert_clean(ran)
    assert words in ran.trace.verdict.unseen[0]


def test_fsdp2_saves_without_memory_or_disk_and_leaves_real_files_alone(run_program):
    code = """
        import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from safetensors.torch import load_file
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard
        from transformers.modeling_utils import safe_save_file

        dist.init_process_group("nccl")
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(16)))
        for unit in (*model, model):
            fully_shard(unit)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.randn(2, 4096, device="cuda")).sum().backward()
            optimizer.step()
        dcp.save(get_model_state_dict(model), checkpoint_id="sharded")
        dcp.load(get_model_state_dict(model), checkpoint_id="sharded")
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        safe_save_file(whole, "model.safetensors")
        torch.save(whole, "precious.pt")
        assert load_file("model.safetensors")["3.weight"].shape == (4096, 4096)
        for name in ("model.safetensors", "precious.pt", "sharded/__0_0.distcp"):
            assert os.stat(name).st_blocks * 512 < os.stat(name).st_size / 10, name
        print(os.getcwd())
    """
    ran = run_program(code, 16, {"precious.pt": "a week of training"}, dry=True)
    assert_clean(ran)
    whole, folder = 16 * 4 * 4096**2, Path(ran.printed(0)[-1])
    assert ran.trace.memory.peak_bytes < whole / 2 and ran.trace.memory.host_peak_bytes >= whole
    assert sorted(path.name for path in folder.iterdir()) == ["precious.pt", "train.py"]
    assert (folder / "precious.pt").read_text() == "a week of training"


def test_the_trainer_needs_only_a_models_configuration(run_program):
    code = """
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

        auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, **dict.fromkeys(auto, "auto")}
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=2, bf16=True,
            gradient_checkpointing=True, deepspeed=config, report_to=[],
        )
        model = get_peft_model(AutoModelForCausalLM.from_pretrained("."), LoraConfig(task_type="CAUSAL_LM"))
        tokens = torch.arange(8192)
        Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64).train()
    """
    files = {"config.json": '{"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 8192}'}
    ran = run_program(code, 8, files, dry=True)
    assert_clean(ran)
    squares = 32 * 8192**2 * 2  # what attention would hold without a fused kernel
    assert 8192 * 8192 * 4 < ran.trace.memory.parts.activations < squares
    assert "read the configuration only" in " ".join(ran.trace.run.about.remarks)


@pytest.mark.parametrize("stage", [0, 3])
def test_from_pretrained_needs_only_a_models_configuration(run_program, stage):
    code = f"""
        import deepspeed, torch
        from transformers import AutoModelForCausalLM
        from transformers.integrations import HfDeepSpeedConfig

        config = {{"zero_optimization": {{"stage": {stage}}}, "train_micro_batch_size_per_gpu": 1}}
        keep_alive = HfDeepSpeedConfig(config)
        model, info = AutoModelForCausalLM.from_pretrained(".", dtype="auto", output_loading_info=True)
        print(list(info["missing_keys"]), model.lm_head.weight is model.model.embed_tokens.weight)
        print(sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters()))
    """
    shape = '"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 8192, "tie_word_embeddings": true'
    ran = run_program(code, 8, {"config.json": f"{{{shape}}}"}, dry=True)
    assert_clean(ran)
    assert ran.printed(0)[-2:] == ["[] True", str(8192 * 4096 + 4 * 4096**2 + 3 * 4096 * 11008 + 3 * 4096)]


def test_memory_is_counted_as_cuda_holds_it(run_program):
    code = """
        import copy, json, torch, torch.nn.functional as F
        from flash_attn import flash_attn_func
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.attention.flex_attention import flex_attention

        def added(make):
            before, held = torch.cuda.memory_allocated(), make()
            return round((torch.cuda.memory_allocated() - before) / 2**26)

        layer = torch.nn.Linear(4096, 4096, bias=False).cuda()
        torch.nn.init.trunc_normal_(layer.weight, std=0.02, a=-0.06, b=0.06)
        error = 1.0
        while error > 0.5:
            error = layer.weight.std().item()
        torch.save(layer.state_dict(), "layer.pt")
        half = torch.empty(1, 32, 8192, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        whole, by_token = half.float(), half.transpose(1, 2)
        sizes = {
            "a copy": added(lambda: copy.deepcopy(layer.state_dict())),
            "a file": added(lambda: torch.load("layer.pt")),
            "a file for the host": added(lambda: torch.load("layer.pt", map_location="cpu")),
            "grouped in 32 bits": added(
                lambda: F.scaled_dot_product_attention(whole, whole[:, :8], whole[:, :8], enable_gqa=True)
            ),
            "flash_attn": added(lambda: flash_attn_func(by_token, by_token, by_token, window_size=(64, 0))),
            "flex": added(lambda: torch.compile(flex_attention)(half, half, half)),
            "a norm": added(lambda: F.rms_norm(half, (128,))),
        }
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            sizes["cuDNN"] = added(lambda: F.scaled_dot_product_attention(half, half, half))
        with torch.autocast("cuda", torch.bfloat16):
            sizes["softmax"] = added(lambda: half.softmax(-1))
        card = torch.cuda.get_device_properties(0)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_allocated() <= torch.cuda.memory_reserved() < torch.cuda.max_memory_reserved()
        print(json.dumps([sizes, card.name, card.major, round(card.total_memory / 2**30, 1)]))
    """
    ran = run_program(code, 1, dry=True, gpu_memory="H100")
    assert_clean(ran)
    sizes, *card = json.loads(ran.printed(0)[-1])
    assert card == ["NVIDIA H100", 9, 79.1] and sizes.pop("grouped in 32 bits") > 32 * 8192**2 * 4 / 2**26
    assert {name: size for name, size in sizes.items() if size != 1} == {"a file for the host": 0, "softmax": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("streams", "words"), [(False, "batches of [2, 900] with"), (True, "rows of 4,096 tokens")])
def test_a_trainers_table_is_searched_and_its_stream_gets_no_verdict(run_program, streams, words):
    code = f"""
        import datasets, tokenizers, transformers, trl
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({{str(n): n for n in range(64)}}, "0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
        data = datasets.Dataset.from_list([{{"input_ids": [3] * (900 if n == 700 else 60)}} for n in range(800)])
        data = data.to_iterable_dataset() if {streams} else data.shuffle(seed=0)
        arguments = trl.SFTConfig("out", max_length=4096, max_steps=99, per_device_train_batch_size=2, report_to=[])
        model = transformers.AutoModelForCausalLM.from_pretrained(".")
        trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    """
    files = {"config.json": '{"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 64}'}
    memory = run_program(code, 2, files, dry=True, gpu_memory="24GB", steps=3).trace.memory
    assert words in memory.headline and memory.fits is (None if streams else True)


def test_the_longest_rows_are_sized_though_the_run_ends_before_them(run_program):
    code = """
        import torch
        from torch.nn.utils.rnn import pad_sequence

        rows = [torch.zeros(4096 if number == 900 else 50 + number % 10, dtype=torch.long) for number in range(1000)]
        model = torch.nn.Embedding(8, 65536).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(rows, 8, collate_fn=lambda rows: pad_sequence(rows, True)):
            model(batch.cuda()).square().sum().backward()
            optimizer.step()
    """
    memory = run_program(code, 1, dry=True, gpu_memory="8GB", steps=3).trace.memory
    assert (memory.fits, memory.batch) == (False, (8, 4096))

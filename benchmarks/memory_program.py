"""Trains one set-up of memory.py for three steps: `memory_program.py SETUP_AS_JSON profiler|cuda|none`.

The second word is what counts rank 0's memory, from before the model is built. It prints `peak BYTES`.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers.integrations import HfDeepSpeedConfig

setup, counter = json.loads(sys.argv[1]), sys.argv[2]
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dtype = torch.bfloat16 if setup["bf16"] else torch.float32


def build(with_dtype: torch.dtype) -> Any:
    width, common = setup["width"], {"vocab_size": 4096, "use_cache": False}
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 4}
    no_dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    config = {
        "llama": lambda: transformers.LlamaConfig(**sizes, **common),
        "gpt2": lambda: transformers.GPT2Config(n_embd=width, n_layer=4, n_head=4, **no_dropout, **common),
        "bert": lambda: transformers.BertConfig(
            **sizes, **common, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        ),
    }[setup["model"]]()
    kind = transformers.AutoModelForMaskedLM if setup["model"] == "bert" else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=with_dtype).train()
    if setup["checkpointing"]:
        model.gradient_checkpointing_enable()
    if setup["lora"]:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return model


def adam(model: Any) -> Any:
    """With the kernels that a GPU would choose, so that the real run and the dry one use the same."""
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], foreach=True)


def batches() -> Any:
    for _ in range(3 * setup["accumulation"]):
        yield torch.randint(4096, (setup["batch"], setup["length"])).to(device)


def train_with_deepspeed() -> None:
    zero = {"stage": setup["stage"], "reduce_bucket_size": 2_000_000, "allgather_bucket_size": 2_000_000}
    if setup["stage"] == 3:
        zero |= {"stage3_prefetch_bucket_size": 1_000_000, "stage3_max_reuse_distance": setup["reuse"]}
        zero |= {"stage3_param_persistence_threshold": 10_000}
    if setup["offload"]:
        zero |= {name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param")[: setup["stage"] - 1]}
    config = {
        "train_micro_batch_size_per_gpu": setup["batch"],
        "gradient_accumulation_steps": setup["accumulation"],
        "bf16": {"enabled": setup["bf16"]},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    _building = HfDeepSpeedConfig(config)
    model = build(dtype)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)
    for tokens in batches():
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()


def train_with_fsdp2() -> None:
    model, mesh = build(torch.float32), init_device_mesh(device.type, (dist.get_world_size(),))
    offload = CPUOffloadPolicy(pin_memory=False) if setup["offload"] else OffloadPolicy()
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for unit in (*layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype), offload_policy=offload)
    optimizer = adam(model)
    for tokens in batches():
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def profiled_peak(profile: Any) -> int:
    """From the allocator's own events. One of gloo's threads may free a block unseen, which its reuse then shows."""
    events, found = list(profile.profiler.kineto_results.experimental_event_tree()), []
    while events:
        events += (event := events.pop()).children
        if hasattr(event.extra_fields, "alloc_size"):
            found.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    live: dict[int, int] = {}
    held = peak = 0
    for _, address, size in sorted(found):
        held -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            held += size
        peak = max(peak, held)
    return peak


def workspaces() -> int:
    """What cuBLAS keeps for forward's thread and for backward's, which a dry run says that it leaves out."""
    for kind in (torch.float32, torch.bfloat16):
        torch.nn.Linear(8, 8, device=device, dtype=kind)(torch.ones(8, 8, device=device, dtype=kind)).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    return int(torch.cuda.memory_allocated())


if counter == "cuda":
    torch.cuda.set_device(device)
before = workspaces() if counter == "cuda" else 0
deepspeed.init_distributed()
profiling = counter == "profiler" and dist.get_rank() == 0
with torch.profiler.profile(profile_memory=True) if profiling else contextlib.nullcontext() as recorded:
    train_with_fsdp2() if setup["stage"] == "FSDP2" else train_with_deepspeed()
if dist.get_rank() == 0 and counter != "none":
    print("peak", profiled_peak(recorded) if profiling else torch.cuda.max_memory_allocated() - before)

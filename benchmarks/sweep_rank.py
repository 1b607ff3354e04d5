"""One architecture, unsharded and then sharded: `sweep_rank.py NAME (load | wrap | build | fsdp2) FOLDER`."""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import transformers
from architectures import ARCHITECTURES, batch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations import HfDeepSpeedConfig

name, mode, folder = sys.argv[1:]
family, auto_class, settings = ARCHITECTURES[name]
auto = getattr(transformers, auto_class)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
rank = dist.get_rank()


def configuration(stage: int) -> dict[str, Any]:
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0} if stage else {}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {**zero, "reduce_bucket_size": 1_000_000},
    }


def tell(key: str, value: object) -> None:
    if rank == 0:
        Path(folder, f"{key}.json").write_text(json.dumps(value))


def spread(model: Any) -> dict[str, tuple[float, float, int]]:
    """Two initialisations draw different numbers, but from one distribution."""
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {key: (p.mean().item(), p.std(correction=0).item(), p.numel()) for key, p in model.named_parameters()}


def losses(model: Any, stage: int) -> list[float]:
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=configuration(stage))
    seen = []
    for step in range(4):
        torch.manual_seed(step)
        training = step < 3
        engine.train(training)
        with torch.set_grad_enabled(training):
            loss = engine(**batch(auto_class, 2 * step + rank)).loss
        if training:
            engine.backward(loss)
            engine.step()
        seen.append(loss.item())
    return seen


def torch_losses(model: Any) -> list[float]:
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    seen = []
    for step in range(4):
        torch.manual_seed(step)
        model.train(step < 3)
        with torch.set_grad_enabled(step < 3):
            loss = model(**batch(auto_class, 2 * step + rank)).loss
        if step < 3:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        seen.append(loss.item())
    return seen


def by_blocks(model: Any) -> Any:
    """A unit for each member of a list of layers, innermost first, and one for the rest."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for block in [block for one in reversed(lists) for block in one if not isinstance(block, torch.nn.ModuleList)]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


torch.manual_seed(0)
source = name if family == "pretrained" else str(Path(folder, "model"))
shape = None if family == "pretrained" else transformers.AutoConfig.for_model(name, **settings)
whole = auto.from_config(shape) if shape else auto.from_pretrained(source)
if mode == "build":
    tell("unsharded", spread(whole))
    partitioning = HfDeepSpeedConfig(configuration(3))
    tell("sharded", spread(auto.from_config(shape)))
elif mode == "fsdp2":
    twin = torch.nn.parallel.DistributedDataParallel(
        copy.deepcopy(whole), find_unused_parameters=True, broadcast_buffers=False
    )
    tell("unsharded", torch_losses(twin))
    tell("sharded", torch_losses(by_blocks(whole)))
else:
    if shape and rank == 0:
        whole.save_pretrained(source)
    tell("unsharded", losses(whole, 0))
    partitioning = HfDeepSpeedConfig(configuration(3)) if mode == "load" else None
    tell("sharded", losses(auto.from_pretrained(source), 3))

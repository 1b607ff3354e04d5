"""A small ZeRO program that tests put their own few lines into."""

import json
import textwrap

from zeroscope.trace.events import Blind

PRELUDE = """
import collections, copy, dataclasses, io, json, os, pickle, threading
import deepspeed, torch, zeroscope
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

Gathered = deepspeed.zero.GatheredParameters
deepspeed.init_distributed()
rank = dist.get_rank()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(16, 32)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        return self.head(self.body(x).tanh())

def begin(stage, zero, extra):
    global config, x
    config = {
        "train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False, **extra,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
    }
    if stage == 3:
        config["zero_optimization"].update({"stage3_param_persistence_threshold": 0, **zero})
    x = torch.randn(4, 16, generator=torch.Generator().manual_seed(rank))
    x = x.bfloat16() if "bf16" in extra else x
    torch.manual_seed(0)

def partitioning():
    return deepspeed.zero.Init(config_dict_or_path=config, enabled=config["zero_optimization"]["stage"] == 3)

def initialize(net):
    global engine, model
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1)
    model, engine = net, deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]
    return engine

def train(steps=1):
    for _ in range(steps):
        loss = engine(x).float().pow(2).mean()
        engine.backward(loss)
        engine.step()
    return loss.item()

train_one_step = train

def tell(value):
    if rank == 0:
        print("result", json.dumps(value.item() if torch.is_tensor(value) else value))
"""


def program(*parts, zero=None, extra=None):
    """The prelude, then each (stage, code) from the same seed."""
    bodies = [f"begin({stage}, {zero or {}!r}, {extra or {}!r})\n{textwrap.dedent(code)}\n" for stage, code in parts]
    return PRELUDE + "\n".join(bodies)


def results(ran):
    return [json.loads(line.removeprefix("result ")) for line in ran.printed(0) if line.startswith("result ")]


def alarms(ran):
    return [finding for finding in ran.trace.findings if finding.severity != "note"]


def assert_no_alarm(ran):
    assert not alarms(ran) and not ran.trace.verdict.failed, ran.trace.report("text") + ran.output[-2000:]


def assert_clean(ran):
    """No finding, in a run that capture followed to its end: after a failure of its own it would find little."""
    gaps = [detail.what for detail in ran.trace.run.catalog.details if isinstance(detail, Blind) and detail.gap]
    assert not gaps, gaps
    assert len(ran.trace.run.ranks) == ran.trace.run.about.processes
    assert_no_alarm(ran)

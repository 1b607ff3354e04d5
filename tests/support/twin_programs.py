"""Programs for the tests of `--verify`."""

from tests.support.zero_program import alarms, assert_clean, program

ADAM = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)
        self.register_buffer("mean", torch.zeros(16))
        self.drop, self.head, self.gain = nn.Dropout(0.1), nn.Linear(16, 5), nn.Parameter(torch.ones([]))

    def forward(self, x):  # The key's bias has a gradient of zero, which Adam makes much of.
        self.mean += x.mean(0)
        return self.gain * self.head(self.drop(self.norm((self.query(x) @ self.key(x).T).softmax(-1) @ x + x)))

import time
torch.seed()
began = time.time()
with partitioning():
    model = Attention()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01), config=config)[0]
for step in range(8):
    loss = engine(torch.randn(4, 16).to(model.gain.dtype)).float().square().mean()
    engine.backward(loss)
    engine.step()
    print(f"loss {loss.item()} after {time.time() - began} s")
"""
TORCH = """
import os, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
rank = dist.get_rank()

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def forward(self, x):
        return x + self.down(checkpoint(self.up, x, use_reentrant=False).tanh())

def train(model, data, passes=1, dtype=torch.float32):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for _ in range(4):
        for number in range(passes):
            if passes > 1:
                model.set_requires_gradient_sync(number == passes - 1)
            loss = model(torch.randn(4, 16, generator=data).to(dtype)).float().square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(loss.item())

torch.manual_seed(0)
own, same = torch.Generator().manual_seed(rank), torch.Generator().manual_seed(0)
"""
TENSOR_PARALLEL = """
model = nn.Sequential(Block(), Block()).to({dtype})
for block in model:
    parallelize_module(block, mesh, {{"up": ColwiseParallel(), "down": RowwiseParallel()}})
train(model, same, dtype={dtype})
"""
ON_META = """
with torch.device("meta"):
    model = nn.Sequential(Block(), Block())
for unit in (*model, model):
    fully_shard(unit, mesh=mesh)
model.to_empty(device="cpu")
for weight in model.parameters():
    nn.init.normal_(weight, std=0.1)
train(model, own)
"""


def verified(run_program, code, **more):
    """A few lines of ZeRO-3 on two ranks."""
    return run_program(program((3, code), **more), verify=True)


def assert_equal(ran):
    assert ran.trace.verification.outcome == "equal", ran.trace.verification.summary
    assert_clean(ran)
    return ran.trace.verification.summary


def assert_mismatch(ran, quantity):
    """No rule explains the difference, so it is the only finding."""
    told = ran.trace.verification
    assert (told.outcome, told.first and told.first.quantity) == ("different", quantity), told.summary
    assert [finding.kind for finding in alarms(ran)] == ["unsharded-mismatch"] and ran.trace.verdict.failed
    return told.first

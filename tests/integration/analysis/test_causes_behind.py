"""Causes that lie away from where a fault shows: a cast, a unit's weights, a buffer's update or a scheduler."""

import pytest

from tests.support.zero_program import alarms, assert_clean, program

PRELUDE = """
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, cpu = dist.get_rank(), torch.device("cpu")
torch.manual_seed(0)

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for _ in range(4):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()

class Centred(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.layer, self.norm, self.update = nn.Linear(8, 8), nn.BatchNorm1d(8), update
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        hidden = self.norm(self.layer(x)) + x
        centred = hidden - self.centre.clone()
        self.seen += x.sum(0)
        self.update(self, hidden.detach().mean(0))
        return centred

def in_place(model, mean):
    model.centre.data.mul_(0.9).add_(mean, alpha=0.1)  # in place

def anew(model, mean):
    model.centre = 0.9 * model.centre + 0.1 * mean  # anew

def shared(model, mean):
    dist.all_reduce(mean)
    in_place(model, mean)

def remembered(model, mean):
    model.centre.copy_(mean)

def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

def two_layers():
    return nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 2, bias=False))
"""
LIGHTNING = """
import lightning, torch

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def on_train_epoch_end(self):
        self.log("everywhere", 1.0, sync_dist=True)
        if self.trainer.is_global_zero:
            self.log("accuracy", 1.0, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(16, 8), 4))
"""


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("train(sharded(Centred(in_place)))", "# in place"),
        ("train(DistributedDataParallel(Centred(anew), broadcast_buffers=False))", "# anew"),
    ],
)
def test_a_buffer_that_each_rank_averages_by_itself(run_program, code, line):
    [finding] = alarms(run_program(PRELUDE + code))
    assert (finding.kind, finding.severity, finding.parameters) == ("replica-mismatch", "warning", ("centre",))
    assert finding.site.text.endswith(line)


@pytest.mark.parametrize("model", ["sharded(Centred(shared))", "sharded(Centred(remembered))"])
def test_buffers_that_are_shared_or_only_remembered_or_never_used(run_program, model):
    assert_clean(run_program(f"{PRELUDE}train({model})"))


@pytest.mark.parametrize(
    ("change", "wrap", "cause"),
    [
        ("bfloat16()", "FullyShardedDataParallel(model, device_id=cpu)", "unit_of_several_dtypes"),
        ("bfloat16()", "sharded(model)", "unit_of_several_dtypes"),
        ("requires_grad_(False)", "FullyShardedDataParallel(model, device_id=cpu)", "unit_partly_frozen"),
    ],
)
def test_a_unit_of_unlike_weights_names_the_odd_ones(run_program, change, wrap, cause):
    [finding] = alarms(run_program(f"{PRELUDE}model = two_layers()\nmodel[1].{change}\ntrain({wrap})"))
    assert (finding.kind, finding.cause, finding.parameters) == ("crash", cause, ("1.weight",))


def test_a_float32_batch_for_weights_that_deepspeed_has_cast(run_program):
    code = "initialize(nn.Sequential(nn.Linear(8, 8)))\nengine(torch.randn(4, 8))"
    [finding] = alarms(run_program(program((3, code), extra={"bf16": {"enabled": True}})))
    assert finding.cause == "input_of_other_dtype" and "DeepSpeed's 16-bit modes" in finding.why
    assert finding.advice[0].code == "x = x.to(torch.bfloat16)" and "before the call" in finding.advice[0].text


ACCUMULATING = """
from contextlib import nullcontext
from torch.nn.utils import clip_grad_norm_
model = DistributedDataParallel(two_layers())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for is_last in (False, True, False, True):
    with nullcontext() if is_last else model.no_sync():
        model(torch.randn(4, 8) + rank).square().mean().backward()
    if {}:
        clip_grad_norm_(model.parameters(), 1.0)
    if is_last:
        optimizer.step()
        optimizer.zero_grad()
"""


def test_clipping_each_micro_batch(run_program):
    [finding] = alarms(run_program(PRELUDE + ACCUMULATING.format(True)))
    assert finding.cause == "clipped_during_accumulation" and "clip_grad_norm_" in finding.site.text
    assert_clean(run_program(PRELUDE + ACCUMULATING.format("is_last")))


SCHEDULED = """
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters={})
engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
for _ in range(8):
    engine.backward(engine(x).sum())
    engine.step()
"""


def test_a_schedule_that_ends_long_before_the_run(run_program):
    [finding] = alarms(run_program(program((3, SCHEDULED.format(3)))))
    assert (finding.kind, finding.step, finding.site.text.strip()) == ("never-trained", 3, "engine.step()")
    assert_clean(run_program(program((3, SCHEDULED.format(7)))))


@pytest.mark.slow
def test_a_metric_that_lightning_reduces_for_one_rank_only(run_program):
    finding, *_ = alarms(run_program(LIGHTNING))
    assert (finding.kind, finding.cause) == ("rank-divergence", "metric_on_some_ranks")
    assert '"accuracy"' in finding.site.text

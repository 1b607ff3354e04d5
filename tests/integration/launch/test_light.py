"""`record --light` on real ranks."""

import re
import time

import pytest

import zeroscope
from tests.integration.launch.test_recording import TORCHRUN, finished, started
from zeroscope.trace.events import Kind

LOCAL = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
LIGHT = ["-m", "zeroscope", "record", "--light", "-o", "streams"]
MODEL = """\
import torch, torch.distributed as dist
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
"""
ZERO3 = f"""{MODEL}
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
zero = {{"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}
config = {{"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": zero}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)
backward, update = engine.backward, engine.step
"""
FSDP2 = f"""{MODEL}
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
for unit in (model[0], model[2], model):
    engine = fully_shard(unit)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
backward, update = torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad())
"""
TRAIN = """
rank = dist.get_rank()
for step in range(41):
    x = torch.randn(2, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    loss = engine(x).square().mean()
    backward(loss)
    update()
    if step == 12:
        with torch.no_grad():
            engine(x)
    if step == 20 and rank == 0:
        model.state_dict()
    if step == 28 and hasattr(engine, "zero_optimization"):
        with deepspeed.zero.GatheredParameters(model[0].bias):
            model[0].bias.sum()
    if step == 32 and hasattr(engine, "zero_optimization"):
        model[2].weight.norm()
if rank == 0:
    print(f"result {loss.item()!r}", flush=True)
"""
HANG = """\
for step in range(12):
    backward(engine(x).sum())
    update()
    if step == 10 and rank == 0:
        open("parted", "w").close()
        with deepspeed.zero.GatheredParameters(model[0].bias) if "deepspeed" in dir() else torch.no_grad():
            dist.barrier()
"""
BRANCHING = """\
import datetime, torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, step):
        if step == 14 and dist.get_rank() == 0:
            dist.all_reduce(torch.ones(3), group=impatient)
        if step in (8, 9, 12):
            return self.left(x)
        return self.right(x)


dist.init_process_group("gloo")
impatient = dist.new_group(timeout=datetime.timedelta(seconds=60))
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), impatient)
model = Experts()
for unit in (model.left, model.right, model):
    fully_shard(unit)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(16):
    model(torch.ones(2, 8), step).sum().backward()
    optimizer.step()
"""


def line_of(source, part):
    return next(number for number, text in enumerate(source.splitlines(), 1) if part in text)


def result(output):
    return re.search(r"result (\S+)", output)[1]


def calls_in(trace, step):
    rank = trace.run.ranks[0]
    return int((rank.steps(rank.positions(Kind.ENTER)) == step).sum())


@pytest.mark.parametrize("system", [ZERO3, pytest.param(FSDP2, marks=pytest.mark.slow)], ids=["zero3", "fsdp2"])
def test_steady_steps_are_light_and_a_misuse_and_a_hang_in_them_are_found(tmp_path, system):
    source = system + TRAIN + HANG
    (tmp_path / "train.py").write_text(source)
    with started([*LOCAL, *LIGHT, "train.py"], tmp_path) as job:
        while not (tmp_path / "parted").exists():
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.1)
        time.sleep(1)
        trace = zeroscope.load(tmp_path / "streams")
    found = [(finding.kind, finding.site.line, finding.step) for finding in trace.findings]
    misuses = [("unguarded-read", line_of(source, "weight.norm()"), 33)] if system is ZERO3 else []
    assert found[:-1] == misuses and found[-1][::2] == ("rank-divergence", 52)
    lines = {side.ranks: [frame.line for frame in side.stack if frame.user] for side in trace.findings[-1].sides}
    assert lines[(1,)] == [line_of(source, "engine(x).sum()")] and lines[(0,)][0] > line_of(source, "parted")
    # The first steps, and those around the evaluation, rank 0's save and the new loop, are in full.
    assert [step for step in range(53) if calls_in(trace, step)] == [*range(5), 13, 14, 21, 22, *range(41, 45)]
    assert "light steps 5-12, 15-40, 45-52." in trace.verdict.unseen[0]
    assert zeroscope.load(trace.save(tmp_path / "job.zeroscope.json")).verdict.unseen[0] == trace.verdict.unseen[0]


def test_a_light_collective_has_the_line_of_its_own_step_and_a_time_out_in_it_is_explained(tmp_path):
    (tmp_path / "train.py").write_text(BRANCHING)
    with started([*LOCAL, *LIGHT, "train.py"], tmp_path) as job:
        job.communicate()
    trace = zeroscope.load(tmp_path / "streams")
    run, rank = trace.run, trace.run.ranks[0]
    assert [(span.first, span.last) for span in run.about.light.steps] == [(5, 14)]

    def place(event):
        line = [frame.line for frame in run.catalog.stack(event.stack) if frame.user][-1]
        return event.detail.operation, event.detail.numel, line

    def collectives_of(step):
        return [place(event) for event in run.events(rank, rank.positions(Kind.COLLECTIVE)) if event.step == step]

    left, right = line_of(BRANCHING, "return self.left"), line_of(BRANCHING, "return self.right")
    in_full = collectives_of(4)
    assert in_full[0][-1] == right and len(in_full) == 3
    for step in range(5, 14):
        assert collectives_of(step) == [(*in_full[0][:-1], left if step in (8, 9, 12) else right), *in_full[1:]]
    finding = trace.findings[0]
    assert (finding.kind, finding.site.line, finding.step) == ("rank-divergence", line_of(BRANCHING, "ones(3)"), 14)


@pytest.mark.slow
@pytest.mark.parametrize("system", [ZERO3, FSDP2], ids=["zero3", "fsdp2"])
def test_light_steps_change_no_result(tmp_path, system):
    (tmp_path / "train.py").write_text(f"{system}{TRAIN}dist.destroy_process_group()\n")
    assert result(finished([*LOCAL, *LIGHT, "train.py"], tmp_path)) == result(finished([*LOCAL, "train.py"], tmp_path))
    assert zeroscope.load(tmp_path / "streams").run.about.light.steps

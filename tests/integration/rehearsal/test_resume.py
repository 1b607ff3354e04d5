"""A job is stopped at its checkpoint and started again."""

import pytest

from tests.support.rehearsed import detail, results
from tests.support.zero_program import alarms, assert_clean

DDP = """
import os, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Dropout({dropout}), nn.Linear(16, 2))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5000)
parts = dict(model=model, optimizer=optimizer, schedule=schedule)
start = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    start = saved["steps"]
    for name in {restored!r}:
        parts[name].load_state_dict(saved[name])
for step in range(start, 10**9):
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(({position}) * 2 + dist.get_rank()))
    model(inputs).square().mean().backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step == 2 and dist.get_rank() == 0:
        torch.save(net.state_dict(), "best.pt")
    if (step + 1) % {period} == 0 and dist.get_rank() == 0:
        torch.save(dict(steps=step + 1, **{{name: part.state_dict() for name, part in parts.items()}}), "last.tmp")
        os.replace("last.tmp", "last.pt")
"""
ALL = ("model", "optimizer", "schedule")


def ddp(restored=ALL, position="step", dropout=0.0, period=20):
    return DDP.format(restored=restored, position=position, dropout=dropout, period=period)


@pytest.mark.parametrize("period", [20, 10**7])
def test_a_job_that_restores_everything_passes(run_program, period):
    ran = run_program(ddp(period=period), rehearse=True)
    assert_clean(ran)
    assert not ran.trace.findings and results(ran)["resume"] == "passed"


@pytest.mark.parametrize(
    ("job", "cause", "severity", "words"),
    [
        (ddp(ALL[1:]), "weights_not_restored", "error", "`0.weight`"),
        (ddp(ALL[::2]), "optimizer_not_restored", "error", "`exp_avg` and `exp_avg_sq`"),
        (ddp(ALL[:2]), "schedule_not_restored", "error", "4,980 steps of the scheduler later"),
        (ddp(position="step - start"), "data_position_not_restored", "warning", "that of step 0"),
    ],
    ids=["weights", "optimizer", "schedule", "data"],
)
def test_what_was_not_restored_is_named(run_program, job, cause, severity, words):
    ran = run_program(job, rehearse=True)
    [finding] = alarms(ran)
    assert (finding.kind, finding.cause, finding.severity) == ("resume-mismatch", cause, severity)
    assert finding.site.line == ran.line("torch.load") and words in " ".join(place.text for place in finding.places)
    assert results(ran)["resume"] == "failed"


def test_dropout_that_starts_afresh_is_a_note(run_program):
    ran = run_program(ddp(dropout=0.5), rehearse=True)
    assert_clean(ran)
    assert [(found.kind, found.severity) for found in ran.trace.findings] == [("resume-mismatch", "note")]


def test_batches_that_are_drawn_at_random_start_afresh_with_a_note(run_program):
    job = ddp().replace(", generator=torch.Generator().manual_seed((step) * 2 + dist.get_rank())", "")
    [finding] = run_program(job, rehearse=True).trace.findings
    assert finding.severity == "note" and "other batches" in finding.title


def test_a_job_that_starts_over_is_told_so_and_arguments_make_it_resume(run_program):
    job = ddp().replace('os.path.exists("last.pt")', '"--resume" in __import__("sys").argv')
    ran = run_program(job, rehearse=True)
    assert_clean(ran)
    assert results(ran)["resume"] == "not reached" and "does not resume by itself" in detail(ran, "resume")
    assert results(run_program(job, rehearse=True, resume_args="--resume"))["resume"] == "passed"


def test_an_exception_in_the_resumed_run_is_reported(run_program):
    ran = run_program(ddp().replace('saved["steps"]', 'saved["step"]'), rehearse=True)
    [finding] = alarms(ran)
    assert finding.kind == "crash" and finding.site.line == ran.line('saved["step"]') and ran.trace.verdict.failed
    assert results(ran)["resume"] == "failed" and results(ran)["export"] == "passed"


EPOCHS = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
rows = torch.randn(50_001, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2)).cuda()
for module in (*model, model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 90 * len(loader))

def state(epoch):
    weights, moments = get_state_dict(model, optimizer)
    return dict(model=weights, optimizer=moments, schedule=schedule.state_dict(), epoch=epoch)

saved = dict(epoch=0)
if os.path.isdir("last"):
    dcp.load(saved := state(0), checkpoint_id="last")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
for epoch in range(saved["epoch"], 90):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        model(batch.cuda()).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    dcp.save(state(epoch + 1), checkpoint_id="last")
"""


def test_a_checkpoint_at_the_end_of_an_epoch_is_resumed(run_program):
    ran = run_program(EPOCHS, rehearse=True)
    assert_clean(ran)
    assert not ran.trace.findings and results(ran)["resume"] == "passed"
    forgetful = run_program(EPOCHS.replace('schedule.load_state_dict(saved["schedule"])', "pass"), rehearse=True)
    assert [finding.cause for finding in alarms(forgetful)] == ["schedule_not_restored"]


def test_a_save_in_the_background_does_not_mix_with_training(run_program):
    job = EPOCHS.replace('"nccl"', '"cpu:gloo,cuda:nccl"').replace("    dcp.save(", "    saving = dcp.async_save(")
    ran = run_program(job + "saving.result()\n", rehearse=True)
    assert_clean(ran)
    assert results(ran)["resume"] == "passed"
    assert ran.trace.run.about.rehearsal.resume.saved_at.line == ran.line("async_save")


def test_an_epoch_loses_whole_steps_and_an_assertion_on_its_length_is_passed_over(run_program):
    job = """
import torch
model, seen = torch.nn.Linear(2, 2), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(7000, 2))
for index, batch in enumerate(loader, 1):
    model(batch).sum().backward()
    seen.append(batch)
    if index % 7 == 0:
        optimizer.step()
assert len(seen) == len(loader)
print("left over", len(seen) % 7)
"""
    ran = run_program(job, 1, rehearse=True)
    assert "left over 0" in ran.printed(0) and not ran.trace.verdict.failed
    assert any(
        f"line {ran.line('assert')}. It failed on the shortened data" in text for text in ran.trace.verdict.unseen
    )

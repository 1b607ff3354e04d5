"""Long runs lose their steady steps, and nothing that a finding or the state at a moment depends on."""

import numpy as np
import pytest

import zeroscope
from tests.support.builder import Job, briefs
from tests.support.handmade import make_run
from zeroscope.analysis.analyze import analyze
from zeroscope.analysis.reduce.steps import analyze_stored, compact
from zeroscope.analysis.state import state_at
from zeroscope.trace.catalog import System
from zeroscope.trace.checks import check_run, check_verdict
from zeroscope.trace.events import Blind, Cause, Change, Checksum, Kind, Phase, PhaseChange, Skipped, State


def gaps(run, rank=0):
    facts = run.events(run.rank(rank), run.rank(rank).positions(Kind.FACT))
    return [(event.detail.first_step, event.detail.last_step) for event in facts if isinstance(event.detail, Skipped)]


def compacted(run):
    whole = analyze(run)
    short, verdict = compact(run, whole, long=0)
    check_run(short)
    check_verdict(short, verdict)
    return whole, short, verdict


def test_a_short_run_is_kept_whole():
    run = make_run(steps=100)
    assert compact(run, analyze(run))[0] is run


def test_first_and_last_steps_and_those_around_a_finding_stay():
    run = make_run(steps=100, faulty=range(49, 100))
    whole, short, verdict = compacted(run)
    assert gaps(short, 0) == gaps(short, 1) == [(5, 47), (53, 94)]
    for before, after in zip(whole.findings[0].moments, verdict.findings[0].moments, strict=True):
        assert after.position < before.position
        assert short.event(after.rank, after.position)[2:4] == run.event(before.rank, before.position)[2:4]
        assert short.event(after.rank, after.position).step == 50
    again = analyze_stored(short, verdict)
    assert again.findings == verdict.findings and again.findings[0].count == whole.findings[0].count == 102
    assert any("47" in sentence or "85" in sentence for sentence in verdict.unseen)


def test_the_state_after_a_gap_is_the_state_that_the_whole_run_had():
    def extra(step):
        return [(Kind.STATE, 0, Change(State.GATHERED, Cause.PREFETCH), -1)] * (step == 93)

    run = make_run(steps=100, faulty=(), extra=extra)
    run.ranks[0].rows = np.delete(run.ranks[0].rows, run.ranks[0].positions(Kind.STATE)[-18:])
    _, short, _ = compacted(run)
    assert gaps(short) == [(5, 94)]
    assert state_at(short, 0, step=95).states == state_at(run, 0, step=95).states == {0: State.GATHERED}


def test_what_happens_for_the_first_time_stays_and_what_is_measured_in_every_step_goes():
    def extra(step):
        measured = [(Kind.FACT, -1, Checksum(1, float(step), 0.0, "float32"), -1)]
        return measured + [(Kind.FACT, -1, Blind("a compiled region"), -1)] * (step >= 29)

    _, short, _ = compacted(make_run(steps=100, faulty=(), extra=extra))
    assert gaps(short) == [(5, 27), (33, 94)]
    assert sum(isinstance(detail, Checksum) for detail in short.catalog.details) == 15


def test_a_saved_long_run_is_small_and_keeps_its_counts(tmp_path):
    trace = zeroscope.Trace(make_run(steps=20_000, faulty=range(7_000, 20_000, 10)))
    loaded = zeroscope.load(trace.save(tmp_path / "long.zeroscope.json"))
    assert (tmp_path / "long.zeroscope.json").stat().st_size < 20_000 and len(trace.events) > 500_000
    assert [(finding.kind, finding.step, finding.count) for finding in loaded.findings] == [
        ("unguarded-read", 7_001, 2_600)
    ]
    assert "not seen" in loaded.report()


PROGRAM = """
    import deepspeed, torch
    deepspeed.init_distributed()
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "zero_optimization": zero}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(40):
        engine.backward(engine(torch.ones(2, 4)).mean())
        engine.step()
        if step >= 19:
            FAULT
"""


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ("pass", []),
        ("model[0].weight.norm()", ["unguarded-read"]),
        ("with deepspeed.zero.GatheredParameters(model[0].bias): model[0].bias.data.zero_()", ["lost-write"]),
    ],
)
def test_a_real_run_is_judged_the_same_without_its_steady_steps(run_program, fault, kinds):
    whole, short, verdict = compacted(run_program(PROGRAM.replace("FAULT", fault)).trace.run)
    assert gaps(short) and gaps(short, 0) == gaps(short, 1)
    again = analyze_stored(short, verdict).findings
    assert [one.kind for one in again if one.severity != "note"] == kinds
    assert [(one.site, one.count) for one in again] == [(finding.site, finding.count) for finding in whole.findings]
    assert [one.moments for one in again] == [finding.moments for finding in verdict.findings]


@pytest.mark.parametrize("wrapper", ["torch.nn.parallel.DistributedDataParallel", "fully_shard"])
def test_other_systems_compact_with_no_false_alarm(run_program, wrapper):
    program = f"""
        import torch
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        model = {wrapper}(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(40):
            model(torch.ones(1 + step % 7, 4)).mean().backward()
            optimizer.step()
    """
    _, short, verdict = compacted(run_program(program, checksums=True).trace.run)
    assert gaps(short) == [(5, 34)] and analyze_stored(short, verdict).findings == ()


EVALUATION = (
    PROGRAM.replace("range(40)", "range(STEPS)").replace("if step >= 19:\n            FAULT", "")
    + """
    with torch.no_grad():
        for batch in range(60):
            engine(torch.ones(1 + batch % 7, 4))
            if batch >= 29:
                model[0].weight.norm()  #!
"""
)


@pytest.mark.parametrize(("steps", "kind"), [(0, "unguarded-read"), (3, "lucky-use")])
def test_a_loop_with_no_optimizer_step_loses_its_steady_iterations_and_keeps_its_finding(run_program, steps, kind):
    ran = run_program(EVALUATION.replace("STEPS", str(steps)))
    whole, short, verdict = compacted(ran.trace.run)
    assert gaps(short, 0) == gaps(short, 1) == [(steps, steps)] * 2
    assert sum(event.detail == PhaseChange(Phase.FORWARD) for event in short.events(short.ranks[0])) == 16 + steps
    assert verdict.unseen == ("44 steady iterations were checked and then left out of this trace.",)
    again = analyze_stored(short, verdict)
    assert [(finding.kind, finding.site.line, finding.count) for finding in again.findings] == [
        (kind, ran.line("#!"), 62)
    ]
    assert again.findings == verdict.findings and again.watched == whole.watched
    assert state_at(short, 0).states == state_at(ran.trace.run, 0).states


def test_a_loop_of_collectives_alone_is_compacted_around_its_divergence():
    job = Job(System.PLAIN)
    for turn in range(100):
        for rank in (0, 1):
            job.on(rank).collective("all_reduce", at=10, numel=4 + rank * (turn == 50))
    whole, short, verdict = compacted(job.run())
    assert len(short.ranks[0].positions(Kind.COLLECTIVE)) == 17
    assert briefs(analyze_stored(short, verdict).findings) == briefs(whole.findings) != []

"""What is made of ranks' stacks, with no process behind them."""

import pytest

import zeroscope
from zeroscope.analysis.outside.parting import Way, _statement
from zeroscope.api.attach import save_for_merging
from zeroscope.api.trace import Trace
from zeroscope.readers.builder import RunBuilder
from zeroscope.readers.frames import PrintedFrame, frames_of
from zeroscope.trace.events import Kind, Sighting
from zeroscope.trace.limits import TraceError
from zeroscope.trace.outside import Outside, Source
from zeroscope.trace.run import About

SOURCE = """\
for epoch in epochs:
    for batch in loader:
        try:
            engine(batch)
        except MemoryError:
            clean_up()
        if rank == 0:
            save()
        log()
for batch in tests:
    engine(batch)
finish()
"""
BARRIER = ("torch/distributed/distributed_c10d.py", 1, "barrier")
REDUCE = ("torch/distributed/distributed_c10d.py", 2, "all_reduce")
LOADER = ("torch/utils/data/dataloader.py", 3, "__next__")


def at(line, *below, **seen):
    return [PrintedFrame("train.py", line, "<module>"), *(PrintedFrame(*frame) for frame in below)], seen


def job(*ranks, size=None, first=0, device="cpu", name="job", started=0.0):
    builder = RunBuilder()
    builder.catalog.sources["train.py"] = SOURCE
    for rank, (stack, seen) in enumerate(ranks, first):
        builder.add(rank, Kind.FACT, Sighting(seconds=10.0, **seen), frames_of(stack))
    about = About(name, size or len(ranks), device=device, started=started, outside=Outside(Source.STACKS))
    return Trace(builder.run(about))


def found(trace):
    return [(one.severity, one.kind, one.ranks, one.site.line) for one in trace.findings]


@pytest.mark.parametrize(
    ("odd", "others", "line", "label"),
    [
        (8, 4, 7, "rank 1 took this branch, and ranks 0, 2 did not"),
        (6, 9, 5, "rank 1 took this branch, and ranks 0, 2 did not"),
        (12, 11, 10, "rank 1 left this loop, and ranks 0, 2 did not"),
        (8, 12, 1, "ranks 0, 2 left this loop, and rank 1 did not"),
        (9, 4, 9, "rank 1 here, ranks 0, 2 on line 4"),
    ],
)
def test_the_line_at_which_the_paths_part(odd, others, line, label):
    (finding,) = job(at(others, REDUCE), at(odd, BARRIER), at(others, REDUCE)).findings
    assert (finding.severity, finding.site.line, finding.label) == ("error", line, label)
    assert [side.ranks for side in finding.sides] == [(1,), (0, 2)]


def test_a_slow_rank_is_no_deadlock():
    for slow in (at(8, moved=True), at(8, BARRIER, moved=True), at(8, LOADER), at(8, REDUCE, stopped=True)):
        assert found(job(slow, at(9, BARRIER))) == [("warning", "crash", (0,), 8)]


def test_a_job_that_gets_on_has_no_finding():
    assert found(job(at(4, REDUCE, moved=True), at(9, BARRIER, moved=True))) == []
    assert found(job(at(4, ran=True), at(4, ran=True))) == [("note", "crash", (0, 1), 4)]
    assert found(job(at(2, LOADER, ran=True), at(2, LOADER, ran=True))) == [("warning", "crash", (0, 1), 2)]


def test_on_gpus_ranks_at_an_ordinary_line_are_not_blamed():
    trace = job(at(8, BARRIER), at(9, ran=True), at(9, ran=True), device="cuda")
    assert found(trace) == [("warning", "rank-divergence", (0, 1, 2), 7)]


def test_one_node_proves_no_deadlock_and_all_nodes_do(tmp_path):
    nodes = [job(at(8, BARRIER), at(4, REDUCE), size=4), job(at(4, REDUCE), at(4, REDUCE), size=4, first=2)]
    assert nodes[0].findings[0].severity == "warning" and "no stack of ranks 2-3" in nodes[0].verdict.unseen[1]
    for node in nodes:
        save_for_merging(node, tmp_path)
    assert found(zeroscope.load(tmp_path)) == [("error", "rank-divergence", (0, 1, 2, 3), 7)]
    save_for_merging(job(at(4, moved=True), name="later", started=9.0), tmp_path)
    with pytest.raises(TraceError, match="different jobs"):
        zeroscope.load(tmp_path)
    assert found(zeroscope.load(tmp_path, run="latest")) == []


def test_a_program_that_is_installed_is_the_users():
    paths = ("bin/kit", "lib/python3.12/site-packages/kit/run.py", "lib/python3.12/site-packages/torch/optim/sgd.py")
    assert [frame.user for frame in frames_of([PrintedFrame(f"/env/{path}", 1, "f") for path in paths])] == [0, 1, 0]


def test_a_callback_that_only_one_rank_is_in():
    def in_trainer(line, *below):
        return at(12, ("/env/site-packages/transformers/trainer.py", line, "train"), *below)

    for line, site, where in ((9, 9, "here"), (8, 7, "in this branch")):
        [finding] = job(in_trainer(20, REDUCE), in_trainer(30, ("train.py", line, "on_log"), BARRIER)).findings
        assert (finding.site.line, finding.label) == (site, f"rank 1 {where}, rank 0 outside this function")


def test_a_branch_and_a_loop_that_both_sides_are_in_are_not_blamed():
    source = "if main:\n    for b in d:\n        if rank == 0:\n            a()\n        b()\n"
    assert _statement(source, [4, 5]) == (Way.BRANCH, 0, 3)
    # The side on the later line may be a round behind.
    assert _statement("for e in d:\n    for b in e:\n        a()\n    b()\n", [3, 4]) is None


@pytest.mark.parametrize(
    ("saves", "generates", "first", "mentions_synced_gpus"),
    [(8, 4, "Saving and loading", False), (4, 8, "Call `generate`", True), (9, 4, "If only some ranks save", True)],
)
def test_one_side_saves_and_the_other_generates(saves, generates, first, mentions_synced_gpus):
    save = ("deepspeed/runtime/engine.py", 1, "save_checkpoint")
    generate = ("transformers/generation/utils.py", 1, "generate")
    (finding,) = job(at(saves, save, BARRIER), at(generates, generate, REDUCE)).findings
    assert finding.advice[0].text.startswith(first)
    assert any("synced_gpus" in advice.code for advice in finding.advice) == mentions_synced_gpus

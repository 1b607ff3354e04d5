"""Hand-written loops: how they are shortened and ended."""

import textwrap

import pytest

import zeroscope
from tests.support.rehearsed import but, detail, results
from tests.support.zero_program import alarms, assert_clean, program


def zero3(code):
    return program((3, "initialize(Net())\n" + textwrap.dedent(code)))


@pytest.mark.parametrize(
    "loop",
    [
        "for step in range(10**9):\n    train()",
        "while True:\n    train()\n    if engine.global_steps == 10**9:\n        break",
        "def fit():\n    while engine.global_steps < 10**9:\n        train()\nfit()",
        "for epoch in range(10**6):\n    for batch in range(10**6):\n        train()",
    ],
)
def test_a_loop_is_ended_and_the_code_after_it_runs(run_program, loop):
    ran = run_program(zero3(f"{loop}\ntorch.save(model.state_dict(), 'final.pt')"), rehearse=True)
    assert [finding.kind for finding in alarms(ran)] == ["empty-save"]
    assert (results(ran)["train"], results(ran)["export"]) == ("passed", "failed")


def test_a_distant_branch_is_taken_early_and_its_hang_is_found(run_program):
    code = """
    for step in range(1, 10**9):
        train()
        if rank == 0 and not step % 10**7:
            model.eval()
            with torch.no_grad():
                engine(x)
        dist.barrier()
    """
    ran = run_program(zero3(code), rehearse=True)
    assert alarms(ran)[0].kind == "rank-divergence" and results(ran)["evaluate"] == "failed"
    assert [site.line for site in ran.trace.run.about.rehearsal.taken_early] == [ran.line("10**7")]


def test_a_branch_that_changes_the_rate_is_not_taken_early(run_program):
    code = """
    for step in range(1, 10**9):
        train()
        if step % 10**7 == 0:
            print("decayed")
            engine.optimizer.param_groups[0]["lr"] /= 10
    """
    ran = run_program(zero3(code), rehearse=True)
    assert_clean(ran)
    assert "decayed" not in ran.output and results(ran)["export"] == "passed"


def test_loaders_keep_their_uneven_last_batch(run_program):
    code = """
    loader = torch.utils.data.DataLoader(torch.randn(100_003, 16), batch_size=4)
    sizes = []
    for epoch in range(50):
        for batch in loader:
            engine.backward(engine(batch).mean())
            engine.step()
        model.eval()
        with torch.no_grad():
            seen = [len(engine(rows)) for rows in loader]
        model.train()
        sizes.append([len(batch), seen[-1], len(seen) < 10])
    tell(sizes)
    """
    ran = run_program(zero3(code), rehearse=True)
    assert_clean(ran)
    assert "result [[3, 3, true], [3, 3, true]]" in ran.printed(0)


def test_a_loop_that_cannot_be_left_ends_the_program_and_the_report_says_so(run_program):
    ran = run_program(zero3("list(map(lambda _: train(), range(10**9)))\nmodel.load_state_dict({})"), rehearse=True)
    assert_clean(ran)
    assert results(ran)["export"] == "not reached" and "cannot leave a loop" in ran.trace.verdict.unseen[0]
    assert ran.line("load_state_dict") in [frame.line for frame in ran.trace.checklist.never_ran]


def test_an_assertion_on_the_whole_training_is_a_limit_and_no_crash(run_program):
    ran = run_program(zero3("for _ in range(10**9):\n    train()\nassert engine.global_steps > 99"), rehearse=True)
    assert not alarms(ran) and ran.trace.verdict.failed and "ended its loop early" in ran.trace.verdict.unseen[0]


def test_an_exception_inside_a_loop_fails_its_stage(run_program):
    ran = run_program(zero3("for step in range(9):\n    train()\n    1 / (2 - step)"), rehearse=True)
    assert [finding.kind for finding in alarms(ran)] == ["crash"]
    assert results(ran) == dict.fromkeys(but(), "not reached") | {"build": "passed", "train": "failed"}


@pytest.mark.parametrize("rehearse", [False, True])
def test_steps_stops_any_run(run_program, rehearse):
    ran = run_program(
        zero3("for _ in range(10**9):\n    train()\ntell(engine.global_steps)"), steps=3, rehearse=rehearse
    )
    assert_clean(ran)
    assert "3 optimizer steps checked" in " ".join(ran.trace.verdict.watched)
    if rehearse:
        assert "result 3" in ran.printed(0)
    else:
        assert "not reached an evaluation, a save or the code after training" in ran.trace.verdict.unseen[0]


def test_a_function_is_rehearsed_too():
    def job():
        import torch

        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10**9):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        print("after")

    trace = zeroscope.run(job, 1, rehearse=True, quiet=True, timeout=60)
    assert [line.text for line in trace.run.output if not line.chatter] == ["after"]


GROWS = """
import torch
from torch.utils.data import DataLoader
model, kept = torch.nn.Linear(4096, 4096).cuda(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(10**6):
    output = model(torch.ones(256, 4096, device="cuda"))
    output.sum().backward()
    optimizer.step()
    {in_training}
model.eval()
with torch.no_grad():
    for batch in DataLoader(torch.empty(10**6, 4096), 256):
        output = model(batch.cuda())
        {in_evaluation}
"""


@pytest.mark.parametrize(
    ("in_training", "in_evaluation", "words"),
    [
        ("", "", "fits, with"),
        ("kept.append(output)", "", "no verdict, as each step keeps 4.19 MB more"),
        (
            "",
            "kept.append(output)",
            "no verdict, as the evaluation was shortened, and each of its batches keeps 4.19 MB",
        ),
    ],
)
def test_a_dry_rehearsal_says_fits_only_where_memory_does_not_grow(run_program, in_training, in_evaluation, words):
    source = GROWS.format(in_training=in_training, in_evaluation=in_evaluation)
    assert words in run_program(source, 1, rehearse=True, dry=True, gpu_memory="24GB").trace.memory.headline


def test_a_compiled_region_is_seen(run_program):
    code = """
    norm = torch.compile(lambda: model.head.weight.norm(), backend="eager")
    train()
    norm()
    """
    ran = run_program(zero3(code), rehearse=True)
    assert [finding.kind for finding in alarms(ran)] == ["unguarded-read"]
    assert not any("compiled" in sentence for sentence in ran.trace.verdict.unseen)


def test_a_hand_built_model_that_is_too_large_is_not_built(run_program):
    ran = run_program("import torch\nmodel = torch.nn.Embedding(2**20, 2**12)", rehearse=True)
    if not ran.trace.verdict.failed:
        pytest.skip("this machine can train 4 billion weights")
    assert not alarms(ran) and "--dry" in ran.trace.verdict.unseen[0] and "too large" in ran.trace.verdict.unseen[0]
    assert detail(ran, "build") and results(ran)["build"] == "not reached"


@pytest.mark.slow
def test_a_fix_is_proven_on_the_rehearsal(tmp_path, monkeypatch):
    code = """
    for step in range(1, 10**9):
        train()
        if step % 10**7 == 0:
            tell(model.head.weight.norm())
    """
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(zero3(code))
    fix = zeroscope.fix("train.py", 2, rehearse=True)
    assert fix.outcome == "proven" and "+        with " in fix.diff, str(fix)

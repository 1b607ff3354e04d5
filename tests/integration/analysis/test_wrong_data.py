"""`wrong-data` on real ranks."""

import pytest

from tests.support.data_programs import PAIRS, RIGHT, Program
from tests.support.zero_program import alarms, assert_clean
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Draw, Epoch, Inputs

QUICK = (
    "no sampler",
    "no set_epoch",
    "random windows",
    "noise inside the model",
    "tensor parallelism with a sampler",
    "accelerate and a sampler",
    "made-up batches",
    "made-up targets",
    "a loader whose batches the loop cuts",
    "sequence parallelism",
)


def named(table):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in table]


def details(ran, kind):
    return [detail for detail in ran.trace.run.catalog.details if isinstance(detail, kind)]


@pytest.mark.parametrize("name", named(PAIRS))
def test_the_fault_is_found_at_its_line_and_the_mended_program_is_clean(run_program, name):
    wrong, right = PAIRS[name]
    ran = run_program(wrong.source, wrong.ranks)
    first, *others = alarms(ran)
    assert (first.kind, first.cause, first.site.line) == ("wrong-data", wrong.cause, wrong.line)
    assert wrong.advice in " ".join(f"{advice.text} {advice.code}" for advice in first.advice)
    assert {finding.kind for finding in others} <= {"replica-mismatch"}  # which different batches lead to
    assert_clean(run_program(right.source, right.ranks))


@pytest.mark.parametrize("name", named(RIGHT))
def test_a_right_program_draws_no_finding(run_program, name):
    ran = run_program(Program(RIGHT[name]).source)
    assert_clean(ran)
    assert "wrong-data" not in [finding.kind for finding in ran.trace.findings]


def test_noise_that_becomes_equal_late_is_found_and_the_record_stays_small(run_program):
    program = Program("""
        use(DDP(net))
        torch.manual_seed(rank)
        sampler = DistributedSampler(dataset)
        loader = DataLoader(dataset, 5, sampler=sampler)
        for epoch in range(25):
            sampler.set_epoch(epoch)
            if epoch == 10:
                torch.manual_seed(0)
            for x, y in (last := iter(loader)):
                step(F.mse_loss(model(x + torch.randn_like(x)), y))  # here
        assert type(torch.randn_like) is type(len) and "_next_data" not in vars(last)
        """)
    ran = run_program(program.source)
    assert [(found.cause, found.site.line, found.step) for found in alarms(ran)] == [
        (FindingCause.SAME_RANDOM_STATE, program.line, 100)
    ]
    assert {inputs.turn for inputs in details(ran, Inputs)} == {*range(12), 100, 101, 102}
    assert {draw.turn for draw in details(ran, Draw)} == {1, 2, 3, 100, 101, 102}
    assert 4 <= len({epoch.number for epoch in details(ran, Epoch)}) <= 8  # Python may specialise the call of `iter`.


@pytest.mark.parametrize("mode", ["dry", pytest.param("rehearse", marks=pytest.mark.slow)])
def test_a_trial_finds_what_the_settings_show(run_program, mode):
    wrong, right = PAIRS["too many parts"]
    assert [found.cause for found in alarms(run_program(wrong.source, **{mode: True}))] == [wrong.cause]
    assert_clean(run_program(right.source, **{mode: True}))


@pytest.mark.slow
def test_a_rehearsal_takes_no_padding_for_an_overlap(run_program):
    source = PAIRS["accelerate and a sampler"][1].source.replace("torch.randn(50, 8)", "torch.randn(20_001, 8)")
    assert_clean(run_program(source, rehearse=True))

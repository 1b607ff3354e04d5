"""What a dry run does where the program wants values or other ranks, and what it refuses."""

import pytest

import zeroscope
from tests.support.zero_program import alarms, assert_clean, program


def dry(run_program, code):
    return run_program(program((3, code)), 8, dry=True)


def test_tokens_and_counts_are_real_and_made_up_values_are_listed(run_program):
    code = """
        initialize(Net())
        loss = engine(x).sum()
        assert not loss.isnan().any() and loss.item() == 1  # asks
        count = (torch.arange(10) % 2 == 0).sum()
        dist.all_reduce(count)
        print(count.item())
        breakpoint()
    """
    ran = dry(run_program, code)
    assert_clean(ran)
    [sentence] = [sentence for sentence in ran.trace.verdict.unseen if sentence.startswith("True values")]
    assert ran.printed(0)[-1] == "40" and sentence.count("line") == 1 and f"line {ran.line('# asks')}" in sentence


def test_experts_are_balanced(run_program):
    code = """
        initialize(Net())
        chosen = engine(x.repeat(10, 1)).topk(2).indices
        print([len(torch.where(chosen == expert)[0]) for expert in range(5)])
    """
    ran = dry(run_program, code)
    assert ran.printed(0)[-1] == "[16, 16, 16, 16, 16]" and "spread evenly" in str(ran.trace.verdict.unseen)


def test_a_check_of_a_made_up_value_is_not_the_programs_fault(run_program):
    ran = dry(run_program, "initialize(Net())\nif train() > 0.5:\n    raise ValueError('it does not learn')")
    assert not alarms(ran) and "no sign of a fault" in ran.trace.verdict.unseen[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nn.Linear(9000, 9000)(torch.randn(2, 8999))", "RuntimeError"),
        ("nn.Embedding(50_000, 4096)(torch.tensor([50_000]))", "index out of range"),
    ],
)
def test_the_programs_own_faults_are_crashes(run_program, fault, message):
    ran = dry(run_program, f"initialize(Net())\ntrain()\n{fault}")
    [finding] = alarms(ran)
    assert (finding.kind, finding.site.line) == ("crash", ran.line(fault)) and message in finding.title


def test_a_fix_and_a_pause_are_refused(tmp_path):
    (script := tmp_path / "train.py").write_text("")
    for call in (zeroscope.fix, zeroscope.debug):
        with pytest.raises(zeroscope.LaunchError, match="--dry"):
            call(script, dry=True)


@pytest.mark.zeroscope(ranks=512, dry=True, gpu_memory="1GB")
def test_the_mark_runs_a_test_dry():
    import torch
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl")
    model = fully_shard(torch.nn.Linear(2**17, 2**17, device="meta")).to_empty(device="cuda")
    assert model.weight.to_local().shape == (2**17 // 512, 2**17)

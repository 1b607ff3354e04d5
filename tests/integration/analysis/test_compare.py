"""Comparing two runs: settings, findings and the first tensor that differs."""

import json

from msgspec import structs

import zeroscope
from tests.support.handmade import FINDING, SITE, VERDICT, make_run
from zeroscope.analysis.compare import Setting, compare
from zeroscope.cli import main
from zeroscope.trace.events import Checksum, Kind
from zeroscope.trace.verdict import Verdict

CLEAN = Verdict("0.1.0")


def measured(outputs, dtype="float32"):
    """A run whose one module gives these (norm, projection) pairs, a step each."""

    def extra(step):
        weight, output = Checksum(1, 3.0, 1.0, dtype), Checksum(1, *outputs[step], dtype)
        return [(Kind.FACT, 0, weight, -1), (Kind.FACT, -1, output, -1)]

    run = make_run(len(outputs), faulty=(), extra=extra)
    run.about = structs.replace(run.about, checksums=True)
    return run


def test_settings_that_differ_are_listed_by_their_path():
    other = make_run(ranks=4, config='{"zero_optimization": {"stage": 2}, "bf16": {"enabled": true}}')
    differences = compare(make_run(), CLEAN, other, CLEAN)
    assert differences.settings == (
        Setting("ranks", "2", "4"),
        Setting("zero_optimization.stage", "3", "2"),
        Setting("bf16.enabled", None, "true"),
    )
    assert differences.divergence is None and "A and B were run without `--checksums`" in differences.cautions[0]


def test_a_finding_that_only_moved_is_neither_gone_nor_new():
    moved = structs.replace(FINDING, site=structs.replace(SITE, line=40))
    write, crash = structs.replace(FINDING, kind="lost-write"), structs.replace(FINDING, kind="crash", parameters=())
    differences = compare(make_run(), Verdict("0", (FINDING, write)), make_run(), Verdict("0", (crash, moved)))
    assert (differences.gone, differences.new, differences.kept) == ((write,), (crash,), (moved,))


def test_rounding_is_no_difference_and_a_permutation_is_one():
    first = measured([(10.0, 2.0), (10.0, 2.0), (10.0, 2.0)])
    found = compare(first, CLEAN, measured([(10.00001, 2.0), (10.0, -1.0), (99.0, 2.0)]), CLEAN).divergence
    assert (found.module, found.weight, found.step, found.rank, found.agreed) == ("embedding", None, 2, 0, 3)
    coarse = compare(first, CLEAN, measured([(10.05, 2.1)] * 3, "bfloat16"), CLEAN)
    assert (coarse.divergence, coarse.compared) == (None, 12)


def test_the_command_tells_whether_a_fix_worked(tmp_path, capsys):
    before = zeroscope.Trace(make_run(), VERDICT).save(tmp_path / "before.json")
    after = zeroscope.Trace(make_run(faulty=())).save(tmp_path / "after.json")
    assert main(["compare", str(before), str(after)]) == 0
    assert "  gone     error[unguarded-read]: " in capsys.readouterr().out
    assert main(["compare", str(after), str(before), "--format", "json"]) == 0
    assert [finding["kind"] for finding in json.loads(capsys.readouterr().out)["new"]] == ["unguarded-read"]


PROGRAM = """
    import deepspeed, torch
    deepspeed.init_distributed()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    zero = {{"stage": {stage}, "stage3_param_persistence_threshold": 0}}
    config = {{"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "zero_optimization": zero}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
    for step in range(3):
        engine.backward(engine(torch.randn(4, 8)).square().mean())
        engine.step()
        if {faulty} and step == 0:
            model[2].weight.data.mul_(0.5)
            if {stage} == 2:
                engine.optimizer.refresh_fp32_params()
"""


def test_it_works_under_zero2_so_why_not_under_zero3(run_program):
    def trace(stage, faulty):
        return run_program(PROGRAM.format(stage=stage, faulty=faulty), checksums=True).trace

    healthy = trace(2, False).compare(trace(3, False))
    assert healthy.divergence is None and healthy.compared > 20 and "equal up to rounding" in str(healthy)
    faulty = trace(2, True).compare(trace(3, True))
    assert Setting("zero_optimization.stage", "2", "3") in faulty.settings
    assert [finding.kind for finding in faulty.new if finding.severity == "error"] == ["lost-write"]
    assert (faulty.divergence.weight, faulty.divergence.step) == ("2.weight", 1)
    assert "first difference  the weight `2.weight` of `Sequential`, in step 1 on rank 0" in str(faulty)

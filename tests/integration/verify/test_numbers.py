"""The verdict is on the numbers: small systematic errors count, and overflows and printed sizes do not."""

import pytest

from tests.support.twin_programs import TORCH, assert_equal, assert_mismatch, verified
from tests.support.zero_program import alarms, program

slow = pytest.mark.slow
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}
ACCUMULATING = """
initialize(Net())
factor = {factor} if engine.zero_optimization_stage() else 1
for _ in range(8):
    engine.backward(engine(torch.randn(4, 16).to(model.body.bias.dtype) + rank).float().square().mean() * factor)
    engine.step()
"""


def accumulating(run_program, factor, dtype, ranks):
    extra = {**dtype, "gradient_accumulation_steps": 8, "gradient_clipping": 0}
    return run_program(program((3, ACCUMULATING.format(factor=factor)), extra=extra), ranks, verify=True)


@pytest.mark.parametrize(
    ("factor", "dtype", "ranks"),
    [
        (1.06, BF16, 2),
        pytest.param(0.97, BF16, 3, marks=slow),
        pytest.param(1.02, BF16, 2, marks=slow),
        pytest.param(1.004, FP16, 2, marks=slow),
        pytest.param(1.0001, {}, 3, marks=slow),
    ],
)
def test_gradients_with_a_common_factor_differ(run_program, factor, dtype, ranks):
    first = assert_mismatch(accumulating(run_program, factor, dtype, ranks), "gradient")
    assert float(first.measure.split()[2]) - 1 == pytest.approx(factor - 1, rel=0.2), first.measure


CANCELLING = """
net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
[nn.init.normal_(weight, std=0.02) for weight in net.parameters()]
initialize(net)
torch.manual_seed(rank)
labels = torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 1, 1]][rank])
for _ in range(3):
    engine.backward(F.cross_entropy(engine(0.01 * torch.randn(4, 8).to(x.dtype)).float(), labels))
    engine.step()
"""


def test_the_rounding_of_gradients_that_cancel_between_ranks_is_no_fault(run_program):
    verification = run_program(program((3, CANCELLING), extra=BF16), 3, verify=True).trace.verification
    assert verification.outcome == "inconclusive" and "magnifies rounding" in verification.summary, verification


@slow
def test_the_twin_takes_a_padded_gradient(run_program):
    code = """
initialize(Net())
engine.backward(engine(x).square().mean())
gradient = deepspeed.utils.safe_get_full_grad(model.head.bias) * 3
deepspeed.utils.safe_set_full_grad(model.head.bias, F.pad(gradient, (0, 2)))
engine.step()
"""
    assert_equal(run_program(program((3, code)), verify=True))


def test_accumulated_rounding_has_no_common_factor(run_program):
    assert_equal(accumulating(run_program, 1, BF16, 3))


@slow
def test_a_rate_that_is_too_large_for_bf16_weights(run_program):
    code = """
model = fully_shard(nn.Linear(128, 128).bfloat16(), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 2e-4 if type(model.weight) is nn.Parameter else 2.5e-4)
model(torch.randn(4, 128).bfloat16()).sum().backward()
optimizer.step()
"""
    assert_mismatch(run_program(TORCH + code, verify=True), "update")


@slow
def test_the_rounding_of_a_long_norm_is_no_fault_of_clipping(run_program):
    code = """
model = fully_shard(nn.Linear(3000, 3000), mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(4, 3000, generator=own)).square().sum().backward()
print(nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor().item())
optimizer.step()
"""
    assert "Printed text differs" not in assert_equal(run_program(TORCH + code, verify=True))


# The bias has the gradient 40,000 or -40,000 in each pass, so a sum overflows or not by the order of its terms.
NEAR_OVERFLOW = """
initialize(nn.Linear(16, 4))
for signs in ({signs}, [[0.01, 0.01], [0.01, 0.01]]):
    for sign in signs[rank]:
        engine.backward(engine(x[:1].half() / 100).float().sum() * sign * 80_000 / 256)
        engine.step()
print(engine.skipped_steps)
"""


@pytest.mark.parametrize(
    ("signs", "run"),
    [
        ("[[1, 1], [-1, -0.9]]", "unsharded"),
        pytest.param("[[1.8 if engine.zero_optimization() else 0.6, 0.1]] * 2", "sharded", marks=slow),
    ],
)
def test_an_overflow_in_one_run_alone(run_program, signs, run):
    extra = {**FP16, "gradient_accumulation_steps": 2}
    summary = assert_equal(verified(run_program, NEAR_OVERFLOW.format(signs=signs), extra=extra))
    assert f"the gradients of step 0, which overflowed only in the {run} run" in summary
    assert "2 printed lines" in summary


@slow
def test_an_overflow_under_torchs_scaler(run_program):
    code = """
model = fully_shard(nn.Linear(16, 4), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", init_scale=256)
for size in (40_000 if type(model.weight) is nn.Parameter else 70_000, 100, 100):
    scaler.scale(model(torch.zeros(1, 16)).float().sum() * size / 256).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
    assert "overflowed only in the sharded run" in assert_equal(run_program(TORCH + code, verify=True))


def test_printed_words_and_sizes_stand_beside_the_verdict(run_program):
    code = """
        print("sharded" if config["zero_optimization"]["stage"] and initialize(Net()).zero_optimization() else "whole")
        print(f"loss {train():.4f}")
        size = sum(weight.numel() * 4 for group in engine.optimizer.param_groups for weight in group["params"])
        print(f"the optimizer's groups hold {size / 1e3:.1f} kB")
        total = torch.tensor(size / 1e3)
        dist.all_reduce(total)
        print(f"{total.item():.1f} kB on all ranks")
        """
    ran = verified(run_program, code)
    assert "2 printed lines" in assert_equal(ran)
    assert (ran.trace.verification.printed.sharded, ran.trace.verification.printed.unsharded) == (
        "`sharded`",
        "`whole`",
    )


def test_a_printed_number_that_comes_from_a_tensor_counts(run_program):
    code = """
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        train()
        print(f"momentum {sum(state['exp_avg'].square().sum() for state in optimizer.state.values()):.6f}")
        """
    assert_mismatch(verified(run_program, code), "printed")


def test_tf32_on_a_cuda_build(run_program):
    code = """
setattr(torch.version, "cu" + "da", "13.0")
torch.backends.fp32_precision = "tf32"
train(fully_shard(Block(), mesh=mesh), own)
"""
    assert_equal(run_program(TORCH + code, verify=True))


def test_no_part_of_a_key_in_a_long_printed_line_is_saved(run_program, tmp_path):
    code = """
        os.environ["WANDB_API_KEY"] = "0f1e2d3c4b5a6978" * 2 + "aa11bb22"
        hf_token = "hf_" + "madeup" * 6
        initialize(Net())
        train()
        key, norm = os.environ["WANDB_API_KEY"], round(model.body.weight.norm().item(), 3)
        print({"project": "p" * 30, "wandb_api_key": key, "lr": 0.001, "norm": norm, "hub": "m" * 20, "t": hf_token})
        """
    ran = verified(run_program, code)
    assert ran.trace.verification.outcome == "different" and alarms(ran)
    saved = ran.trace.save(tmp_path / "run.zeroscope.json").read_text()
    assert "'norm': 0.0" in saved and "6978aa11" not in saved and "hf_madeup" not in saved

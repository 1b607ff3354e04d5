"""`--verify` on real ranks: right programs equal their twins, and a fault is named where it first shows."""

import json

import pytest

import zeroscope
from tests.support.twin_programs import ADAM, ON_META, TENSOR_PARALLEL, TORCH, verified
from tests.support.zero_program import alarms, assert_clean, program

ON_A_GPU = f"""
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
{ADAM}
end.record()
print(f"{{start.elapsed_time(end):.0f}} ms, {{torch.cuda.max_memory_allocated()}} bytes")
"""
CLIPPED = {"gradient_clipping": 0.5}
RIGHT = {
    "ZeRO-3": (3, program((3, ADAM), extra=CLIPPED)),
    "ZeRO-3 in bf16": (3, program((3, ADAM), extra={"bf16": {"enabled": True}, "gradient_accumulation_steps": 2})),
    "ZeRO-2 in fp16": (2, program((2, ADAM), extra={"fp16": {"enabled": True, "initial_scale_power": 8}, **CLIPPED})),
    "ZeRO-1 with fp32 gradients": (
        2,
        program((1, ADAM), extra={"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    ),
    "loss.backward()": (2, program((3, ADAM.replace("engine.backward(loss)", "loss.backward()")))),
    "CUDA's events and memory figures": (2, program((3, ON_A_GPU))),
    "FSDP2, mixed and seeded by rank": (
        3,
        TORCH
        + """
torch.manual_seed(rank)
model = nn.Sequential(Block(), Block())
for unit in (*model, model):
    fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
train(model, own, passes=2)
""",
    ),
    "FSDP2 from the meta device": (2, TORCH + ON_META),
    "FSDP1": (2, TORCH + "train(FullyShardedDataParallel(Block(), device_id=torch.device('cpu')), own)"),
    "tensor parallelism": (2, TORCH + TENSOR_PARALLEL.format(dtype="torch.float32")),
    "tensor parallelism in bf16": (2, TORCH + TENSOR_PARALLEL.format(dtype="torch.bfloat16")),
}


@pytest.mark.parametrize("name", RIGHT)
def test_rounding_is_no_difference(run_program, name):
    ranks, text = RIGHT[name]
    ran = run_program(text, ranks, verify=True)
    assert ran.trace.verification.outcome == "equal", ran.trace.verification.summary
    assert "gradients" in ran.trace.verification.summary and "updates" in ran.trace.verification.summary
    assert_clean(ran)


def test_the_sharded_run_gives_its_own_numbers(run_program):
    text = program((3, "initialize(Net())\ntell(train(3))"))
    assert run_program(text, verify=True).printed(0) == run_program(text).printed(0)


def test_a_finding_says_what_it_cost(run_program, tmp_path):
    ran = verified(run_program, "initialize(Net())\ntrain()\nprint(f'{model.head.weight.norm():.2f}')")
    (finding,) = alarms(ran)
    effect = next(place for place in finding.places if place.label == "effect")
    assert finding.kind == "unguarded-read"
    assert effect.text.startswith("the program prints `0.00`; unsharded it prints `1.")
    loaded = zeroscope.load(ran.trace.save(tmp_path / "run.zeroscope.json"))
    assert loaded.findings[0].places[-1].text == effect.text
    assert json.loads(loaded.report("json"))["verify"]["outcome"] == "different"
    assert "0.00" not in ran.trace.report("text", redact=True)


def test_a_fault_that_no_rule_knows(run_program):
    ran = verified(
        run_program,
        """
        class Normalised(torch.optim.SGD):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= 0.1 * weight.grad / weight.grad.abs().max()

        model = Net()
        engine = deepspeed.initialize(model=model, optimizer=Normalised(model.parameters()), config=config)[0]
        engine.backward(engine(x).square().mean())
        engine.step()  # here
        """,
    )
    first, finding = ran.trace.verification.first, alarms(ran)[0]
    assert (first.quantity, first.name, first.step, first.rank) == ("update", "body.weight", 0, 0)
    assert (finding.kind, finding.parameters) == ("unsharded-mismatch", ("body.weight",))
    assert "# here" in finding.site.text and finding.moments == (first.moment,) and ran.trace.verdict.failed


def test_a_lost_initialisation_is_no_other_draw(run_program):
    code = "with partitioning():\n    net = Net()\nnn.init.normal_(net.head.weight, std=0.01)\ninitialize(net)\ntrain()"
    first = verified(run_program, code).trace.verification.first
    assert (first.quantity, first.name) == ("weight", "head.weight")


def test_the_first_nan_is_named(run_program):
    code = "initialize(Net())\ntrain()\nx[0, 0] = float('nan') if rank else 0\nengine(x)"
    told = verified(run_program, code).trace.verification
    odd = told.not_finite
    assert (told.outcome, odd.module, odd.rank, odd.step, odd.sharded) == ("inconclusive", "body", 1, 1, "NaN")


def test_chance_is_inconclusive(run_program):
    ran = verified(run_program, "initialize(Net())\nx = torch.tensor(list(os.urandom(64))).view(4, 16) / 99\ntrain()")
    assert ran.trace.verification.outcome == "inconclusive" and "not deterministic" in ran.trace.verification.summary
    assert_clean(ran)


def test_a_failure_is_set_beside_the_twin(run_program):
    told = verified(run_program, "initialize(Net())\nx @ model.body.weight.T").trace.verification
    assert (told.outcome, told.summary) == ("different", "The program raises RuntimeError; unsharded it finishes.")
    told = verified(run_program, "initialize(Net())\n1 / 0").trace.verification
    assert told.outcome == "inconclusive" and "Unsharded too, the program raises ZeroDivisionError" in told.summary
    assert "(train.py, line " in told.summary


def test_a_crash_that_a_wrapper_may_have_caused_is_not_put_down_to_the_program(run_program):
    code = TORCH + "model = Block()\nmodel.width = 48\nnn.parallel.DistributedDataParallel(model).width"
    summary = run_program(code, verify=True).trace.verification.summary
    assert "AttributeError" in summary and summary.endswith("still has DDP's wrapper, which can be the cause.")


def test_the_twin_meets_the_files_of_before_and_leaves_those_of_the_run(run_program, tmp_path):
    (log := tmp_path / "log.txt").write_text("old\n")
    code = f"""
        initialize(Net())
        train()
        if rank == 0:
            print(open({str(log)!r}).read(), os.listdir({str(tmp_path)!r}))
            with open({str(log)!r}, "a") as file:
                file.write(f"stage {{engine.zero_optimization_stage():d}}\\n")
            os.mkdir({str(tmp_path / "out")!r})
        """
    assert verified(run_program, code).trace.verification.outcome == "equal"
    assert log.read_text() == "old\nstage 3\n" and (tmp_path / "out").is_dir()


def test_compare_sees_doubled_gradients_across_stages(run_program):
    def run(stage, factor):
        code = f"""
            model = Net()
            engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
            for _ in range(2):
                engine.backward({factor} * engine(x).square().mean() / 10)
                engine.step()
            """
        return run_program(program((stage, code)), checksums=True).trace

    plain = run(0, 1)
    assert plain.compare(run(2, 1)).divergence is None
    found = plain.compare(run(3, 2)).divergence
    assert (found.weight, found.gradient, found.step) == ("body.weight", True, 0)
    assert found.norms[1] == pytest.approx(2 * found.norms[0], rel=1e-4)

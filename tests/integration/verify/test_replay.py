"""With more values than may be stored, digests decide, or else a replay that takes turns with the twin."""

import contextlib

import pytest

from tests.support.twin_programs import ADAM, assert_equal, assert_mismatch
from tests.support.zero_program import program
from zeroscope.api import verify as verifying
from zeroscope.api.display.screen import Screen
from zeroscope.api.run import plan_for

REPLAYED = "second sharded run"
ACCUMULATED = {"bf16": {"enabled": True}, "gradient_accumulation_steps": 2}


@pytest.fixture(autouse=True)
def no_room(monkeypatch):
    monkeypatch.setattr(verifying, "STORED_BYTES", 0)


class Measuring(Screen):
    """Notes the most bytes of values that were on disk at once."""

    peak = 0

    def watch(self, supervisor):
        self.folder = supervisor.plan.verifying.folder

    def update(self, *_):
        with contextlib.suppress(FileNotFoundError):
            self.peak = max(self.peak, sum(file.stat().st_size for file in self.folder.rglob("values-*")))


def test_identical_values_need_no_replay(run_program):
    assert REPLAYED not in assert_equal(run_program(program((3, "initialize(Net())\ntrain(3)")), verify=True))


def test_a_replay_keeps_two_steps_on_disk_and_leaves_no_mark(tmp_path):
    code = f"""
        torch.seed()
        initialize(nn.Linear(16, 100_000))
        for _ in range(20):
            x = torch.randn(4, 16).bfloat16()
            print(train())
        with open({str(tmp_path / "log")!r}, "a") as log:
            log.write("once")
        """
    (script := tmp_path / "train.py").write_text(program((3, code), extra=ACCUMULATED))
    screen, float32_model = Measuring(), 17 * 100_000 * 4
    told = verifying.verify(plan_for(script, 2, (), (), {"verify": True}), screen).verification
    assert told.outcome == "equal" and REPLAYED in told.summary and "over 10 steps" in told.summary, told.summary
    assert "40 printed lines" in told.summary
    assert 2 * float32_model < screen.peak < 8 * float32_model  # Of all steps it would be 25 times the model.
    assert (tmp_path / "log").read_text() == "once" * 2


@pytest.mark.parametrize(
    ("fault", "quantity"),
    [
        ("loss.register_hook(lambda gradient: gradient * 1.05)", "gradient"),
        pytest.param("engine.optimizer.param_groups[0]['lr'] *= 1.01", "update", marks=pytest.mark.slow),
    ],
)
def test_a_small_fault_in_a_late_step_is_found(run_program, fault, quantity):
    late = f"    if step >= 6 and engine.zero_optimization():\n        {fault}\n    engine.backward(loss)"
    code = ADAM.replace("    engine.backward(loss)", late)
    ran = run_program(program((3, code), extra={**ACCUMULATED, "gradient_clipping": 0}), verify=True)
    assert assert_mismatch(ran, quantity).step == 3
    assert ran.trace.report("text")


@pytest.mark.slow
def test_a_replay_that_fails_as_the_run_did(run_program):
    code = ADAM + "x.to(model.gain.dtype) @ model.key.weight.T"
    told = run_program(program((3, code), extra=ACCUMULATED), verify=True).trace.verification
    assert told.summary == "The program raises RuntimeError; unsharded it finishes."

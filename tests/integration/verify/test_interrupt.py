"""An interrupted `--verify` proves nothing, wherever the interrupt finds it."""

import pytest

from zeroscope.api import verify as verifying
from zeroscope.api.display.screen import Screen
from zeroscope.api.run import plan_for

# The second twin runs, as the two runs differ by chance.
PROGRAM = "import os, torch\ntorch.nn.Linear(64, 1)(torch.tensor(list(os.urandom(64))).float())"


class Interrupting(Screen):
    """Ctrl-C in one of the runs: while it starts, or just as its ranks have finished."""

    def __init__(self, run, moment):
        self.run, self.moment, self.ended = run, moment, 0

    def _interrupt(self, moment):
        if (self.ended, moment) == (self.run, self.moment):
            self.moment = None
            raise KeyboardInterrupt

    def update(self, *_):
        self._interrupt("start")

    def rest(self, whole):
        self._interrupt("end")
        self.ended += 1


@pytest.fixture
def plan(tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    return plan_for(script, 1, (), (), {"verify": True})


def assert_proves_nothing(trace):
    assert (trace.run.about.ending, trace.verification.outcome) == ("interrupted", "inconclusive")
    assert "interrupted" in trace.verification.summary and trace.verdict.failed


@pytest.mark.parametrize("moment", ["start", "end"])
@pytest.mark.parametrize("run", [0, 1, 2])
def test_in_any_run(plan, run, moment):
    screen = Interrupting(run, moment)
    assert_proves_nothing(verifying.verify(plan, screen))
    assert screen.ended == run + 1


def test_between_two_runs(plan, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verifying, "suspects", interrupt)
    assert_proves_nothing(verifying.verify(plan, Screen()))

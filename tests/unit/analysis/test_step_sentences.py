"""ZeRO-3 releases and gathers frozen weights around a step too, so no sentence says that the step changes one."""

import pytest

from tests.support.synthetic import synthetic
from zeroscope.analysis.explain.event_text import tell
from zeroscope.trace.events import Cause, Change, State


@pytest.mark.parametrize("state", State)
def test_a_move_around_a_step_is_not_put_down_to_a_change(state):
    run, _ = synthetic(blocks=1, steps=1)
    told = tell(run, run.event(0, 0)._replace(detail=Change(state, Cause.STEP)))
    assert "step" in told and "change" not in told

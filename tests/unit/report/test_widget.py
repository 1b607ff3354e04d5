"""The widget, from Python's side."""

import pytest
from traitlets import TraitError

from tests.support.synthetic import synthetic
from zeroscope.report.widget import Viewer
from zeroscope.trace.events import State

RUN, VERDICT = synthetic()


def test_choosing_a_finding_moves_the_cursor_and_the_selection_with_no_browser():
    viewer = Viewer(RUN, VERDICT)
    assert (viewer.finding, viewer.selection) == (0, "blocks.5.up.weight")
    viewer.finding = 1
    assert (viewer.cursor, viewer.selection) == ((0, VERDICT.findings[1].moments[0].position), "blocks.0.down.weight")
    assert viewer.state[viewer.selection] is State.PARTITIONED


def test_values_are_put_in_the_viewers_terms():
    viewer = Viewer(*synthetic(faulty=False))
    assert (viewer.cursor, viewer.selection, viewer.finding) == (None, None, None)
    viewer.cursor, viewer.selection = (1, -1), "Net:blocks.2"
    assert (viewer.cursor, viewer.selection) == ((1, len(RUN.ranks[1].rows) - 3), "blocks.2")


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("cursor", (5, 0), "no rank 5"),
        ("cursor", (0, 10**6), "no event 1000000"),
        ("selection", "lm_head", "no weight or module named lm_head"),
        ("finding", 2, "no finding 2"),
    ],
)
def test_what_is_not_in_the_trace_is_refused(name, value, complaint):
    with pytest.raises(TraitError, match=complaint):
        setattr(Viewer(RUN, VERDICT), name, value)

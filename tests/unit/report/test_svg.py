"""The SVG picture."""

from xml.etree import ElementTree

import pytest
from msgspec import structs

from tests.support.synthetic import synthetic
from zeroscope.report import svg
from zeroscope.trace.verdict import Moment, Side


def texts(run, verdict):
    root = ElementTree.fromstring(svg.render(run, verdict))
    assert {element.tag.rpartition("}")[2] for element in root.iter()} <= {
        "svg",
        "title",
        "defs",
        "pattern",
        "rect",
        "path",
        "text",
    }
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def test_it_shows_the_finding_its_line_and_its_weight_in_the_tree():
    shown = texts(*synthetic())
    assert shown[0] == "error[unguarded-read]: blocks.5.up.weight was used while partitioned"
    assert {"train.py, line 5", "rank 0, step 1", "backward", "unguarded-read"} <= set(shown)
    below = [text for text in shown[shown.index("5") :] if text not in ("forward", "backward")]
    assert below[:5] == ["5", "up", "weight", "[256, 64]", "○ partitioned"]


def test_each_side_of_a_disagreement_gets_a_lane():
    run, verdict = synthetic(ranks=4)
    sides = (Side((0, 1, 3), "waits", moment=Moment(0, 60)), Side((2,), "went on", moment=Moment(2, 400)))
    shown = texts(run, structs.replace(verdict, findings=(structs.replace(verdict.findings[0], sides=sides),)))
    assert {"ranks 0-1, 3, step 0", "rank 2, step 1", "rank 2: went on"} <= set(shown)


def test_markup_and_control_characters_stay_text():
    assert "saw shape [0]<script>&\\x00" in texts(*synthetic(text="<script>&\0"))


@pytest.mark.parametrize("ranks", [slice(None), slice(0)])
def test_a_clean_run_and_one_with_no_stream_are_drawn(ranks):
    run, verdict = synthetic(faulty=False)
    run.ranks = run.ranks[ranks]
    shown = texts(run, verdict)
    assert shown[0] == "No errors or warnings"
    assert ("rank 0, step 1" in shown) == bool(run.ranks)

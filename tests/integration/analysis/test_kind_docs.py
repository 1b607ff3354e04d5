"""The examples that `zeroscope explain` shows do what it says of them."""

import runpy
import textwrap
from functools import partial
from pathlib import Path

import pytest

from tests.integration.analysis import test_layouts
from tests.support.misuses import DEFAULTS
from tests.support.zero_program import alarms, assert_clean, program
from zeroscope.analysis.rules.registry import KINDS


def example(kind, code):
    if kind in ("layout-mismatch", "replica-mismatch", "wrong-data"):
        return test_layouts.PRELUDE + ("x = same\n" if kind == "layout-mismatch" else "") + code
    making = "" if kind in ("replaced-parameter", "never-trained", "needless-gather") else "initialize(Net())\n"
    return program((3, making + textwrap.dedent(code)), zero=DEFAULTS if kind == "lucky-use" else {})


@pytest.mark.parametrize("kind", KINDS)
def test_the_wrong_example_is_found_and_the_right_one_is_clean(run_program, kind):
    run_program = partial(
        run_program, verify=kind in ("unsharded-mismatch", "world-size-mismatch"), rehearse=kind == "resume-mismatch"
    )
    if kind == "out-of-memory":
        run_program = partial(run_program, dry=True, gpu_memory="4GB")
    wrong, right = (run_program(example(kind, code)) for code in (KINDS[kind].wrong, KINDS[kind].right))
    found = wrong.trace.findings if kind == "needless-gather" else alarms(wrong)
    assert [finding.kind for finding in found] == [kind], wrong.trace.report("text")
    assert_clean(right)
    assert kind != "needless-gather" or not right.trace.findings


def test_the_manual_has_the_same_text():
    pages = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "findings_pages.py"))["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "run scripts/findings_pages.py"

"""The edit that an ordinary report prints is applied as a reader would apply it, and mends the program."""

from importlib import resources

import pytest

from tests.support.fixable import FIXABLE, apply_printed


def alarms(ran):
    return [finding for finding in ran.trace.findings if finding.severity != "note"]


@pytest.mark.parametrize("name", FIXABLE)
def test_the_printed_edit_mends_the_program(run_program, name):
    case = FIXABLE[name]
    report = run_program(case.source).trace.report()
    assert "This edit is untested" in " ".join(report.split()), report
    mended = run_program(apply_printed(report, case.source))
    assert not alarms(mended) and not mended.trace.verdict.failed, f"{mended.source}\n{mended.trace}"
    assert [text for text in case.has if text not in mended.source] == [], mended.source
    assert "GatheredParameters(model.parameters()" not in mended.source


def test_the_printed_edit_mends_both_lines_of_the_demo(run_program):
    source = resources.files("zeroscope.demos").joinpath("codebook.py").read_text()
    mended = run_program(apply_printed(run_program(source).trace.report(), source))
    assert not alarms(mended) and "validation loss" in mended.output, mended.source

"""A folder of labelled programs, named in ZEROSCOPE_CORPUS. CONTRIBUTING.md gives its layout."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.zero_program import alarms, assert_clean

CORPUS = os.environ.get("ZEROSCOPE_CORPUS")
PROGRAMS = sorted(Path(CORPUS).absolute().glob("*/*.py")) if CORPUS else []
pytestmark = pytest.mark.skipif(not CORPUS, reason="ZEROSCOPE_CORPUS names no folder of programs")
each_program = pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")


def label(path):
    return json.loads(path.with_name("case.json").read_text())


def test_the_folder_holds_programs():
    assert PROGRAMS


@each_program
def test_the_verdict_is_the_labelled_one(run_program, path):
    case = label(path)
    ran = run_program(path.read_text(), case["ranks"])
    if path.stem == "fixed":
        assert_clean(ran)
        return
    assert alarms(ran), ran.trace.report("text")
    first, wanted = alarms(ran)[0], case.get("parameter")
    assert first.kind in case["kinds"] and "# culprit" in first.site.text, ran.trace.report("text")
    assert wanted is None or any(f".{name}".endswith(f".{wanted}") for name in first.parameters)


@each_program
def test_a_cold_start_agrees_with_a_warm_one(run_program, path):
    def outcome(ran):
        found = [(one.kind, one.severity, one.parameters, one.site and one.site.line) for one in alarms(ran)]
        # A faulty program may compute with uninitialised memory.
        return found, ran.trace.verdict.failed, path.stem == "fixed" and re.findall("result: .*", ran.output)

    warm, cold = (run_program(path.read_text(), label(path)["ranks"], cold=cold) for cold in (False, True))
    assert outcome(cold) == outcome(warm)

"""The installed libraries raise each error of the table, and each piece of its advice cures it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.builder import Job
from zeroscope.analysis.explain.library_error_table import ERRORS
from zeroscope.analysis.explain.library_errors import errors_in
from zeroscope.trace.catalog import Frame
from zeroscope.trace.causes import FindingCause

pytestmark = pytest.mark.slow
PROGRAM = str(Path(__file__).parents[2] / "support" / "refused_calls.py")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refused")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", PROGRAM, "outcomes.json"]
    subprocess.run(command, cwd=folder, env={**os.environ, "DS_ACCELERATOR": "cpu"}, check=True, timeout=600)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("name", ERRORS)
def test_the_real_exception_gets_its_row_and_the_advice_cures_it(outcomes, name):
    error, (raised, *cured) = ERRORS[name], outcomes[name]
    assert cured == [None] * len(error.advice)
    frames = tuple(Frame(file, line, function, user=file == PROGRAM) for file, line, function in raised["frames"])
    job = Job()
    (job.on(0) if error.on_some_ranks else job).raises(raised["type"], at=frames, message=raised["message"])
    finding = job.finding()
    assert finding.cause is FindingCause.REFUSED_BY_LIBRARY
    assert max(error.why.replace("}", "{").split("{"), key=len) in finding.why
    assert [found.why for found in errors_in(raised["message"])] == [finding.why] * error.own_words

"""The examples in the manual's pages on sharing, comparing, the viewer, the trace format and testing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import zeroscope
from tests.support.manual import commands, examples
from tests.support.zero_program import PRELUDE
from zeroscope.trace.events import Kind

TRAIN = """
import sys
begin(int(sys.argv[1]) if sys.argv[1:] else 3, {}, {})
initialize(nn.Sequential(collections.OrderedDict(body=nn.Linear(16, 8), lm_head=nn.Linear(8, 4))))
for _ in range(4):
    train()
    model.lm_head.weight.data.mul_(0.5)
"""
CODEBOOK = """
def make_model():
    import torch
    model = torch.nn.Embedding(8, 4)
    model.nearest = lambda batch: (batch - model.weight.mean()).argmin()
    return model

def make_batch():
    import torch
    return torch.ones(4)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "train.py").write_text(PRELUDE + TRAIN)
    return folder


def shell(folder, text):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["bash", "-c", text], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def shared(folder):
    return shell(folder, commands("sharing.md"))


def test_sharing(folder, shared, monkeypatch, capsys):
    assert shared.returncode == 0 and "<details>" in shared.stdout, shared.stderr
    monkeypatch.chdir(folder)
    exec(*examples("sharing.md"), {"zeroscope": zeroscope})
    assert "lost-write" in capsys.readouterr().out
    assert zeroscope.load("without-source.zeroscope.json.gz").run.catalog.sources == {}


def test_the_viewer_and_the_trace_format(folder, shared, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"trace": zeroscope.load("bug.zeroscope.json.gz")}
    names["trace"].save("run.zeroscope.json.gz")
    exec(*examples("viewer.md"), names)
    assert (names["viewer"].cursor, names["viewer"].selection) == ((1, 120), "lm_head.weight")
    kinds = [event.kind for event in names["trace"].events if event.rank == 0]
    exec(*examples("trace-format.md"), names)
    assert list(map(Kind, names["kinds"])) == kinds


@pytest.mark.slow
def test_comparing(folder):
    compared = shell(folder, commands("compare.md"))
    assert compared.returncode == 0, compared.stderr
    assert "first difference  the weight `lm_head.weight` of `Sequential`, in step 1" in compared.stdout


def test_the_marked_test_fails_with_the_report(tmp_path):
    (tmp_path / "test_codebook.py").write_text("".join(examples("testing.md")) + CODEBOOK)
    tested = shell(tmp_path, "pytest -q")
    assert tested.returncode == 1 and "error[unguarded-read]: weight was used while partitioned" in tested.stdout

"""`zeroscope.fix` and `zeroscope fix` on real ranks: what is proven, what is declined, and what is written."""

import json
import os
import subprocess
from importlib import resources
from pathlib import Path

import pytest

import zeroscope
from tests.support.fixable import FIXABLE, Fixable
from tests.support.manual import DOCS, examples
from zeroscope.cli import main

TWO_FAULTS = Fixable(
    """
    from measures import size
    TRAINED
    torch.save(torch.ones(1), "made.pt")
    print(size(model.head))
    print(model.body.weight[0, 0].item(), "hunter")
    """,
    (),
)
MEASURES = "# -*- coding: latin-1 -*-\r\ndef size(layer):\r\n\treturn layer.weight.norm().item()  # gr\xf6\xdfe"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fix(body):
    Path("train.py").write_text(Fixable(body, ()).source)
    return zeroscope.fix("train.py", 2, timeout=120)


def test_the_demo_gets_the_patch_that_the_readme_shows(capsys):
    source = resources.files("zeroscope.demos").joinpath("codebook.py").read_text()
    Path("codebook.py").write_text(source)
    assert main(["fix", "-n", "2", "-o", "run.zeroscope.json", "codebook.py"]) == 0
    printed = capsys.readouterr().out
    assert Path("codebook.py").read_text() == source and "equals the original program run unsharded" in printed
    (shown,) = examples("../README.md", "diff")
    assert shown in printed and shown in (DOCS / "fix.md").read_text()

    subprocess.run(["git", "apply"], input=printed, text=True, check=True)
    assert zeroscope.run("codebook.py", 2, quiet=True).verdict.failed is False

    loaded = zeroscope.load("run.zeroscope.json")
    assert "### Fix: a patch was run and is proven" in loaded.report("markdown") and shown in loaded.report("markdown")
    assert json.loads(loaded.report("json"))["run"]["patch"]["outcome"] == "proven"
    assert "lengths" not in loaded.report("json", redact=True)


def test_it_goes_on_to_a_hidden_fault_and_into_an_imported_file_and_writes_only_when_asked():
    Path("train.py").write_text(TWO_FAULTS.source)
    Path("measures.py").write_bytes(MEASURES.encode("latin-1"))
    found = zeroscope.fix("train.py", 2, timeout=120)
    assert (found.outcome, sorted(found.texts)) == ("proven", ["measures.py", "train.py"]), found
    assert set(os.listdir()) - {"__pycache__"} == {"train.py", "measures.py"}

    Path("train.py").write_text(f"{TWO_FAULTS.source}# later\n")
    with pytest.raises(zeroscope.LaunchError, match=r"train\.py has changed"):
        found.write()
    assert Path("measures.py").read_bytes() == MEASURES.encode("latin-1")

    Path("train.py").write_text(TWO_FAULTS.source)
    assert found.write() == ["measures.py", "train.py"]
    written = Path("measures.py").read_bytes().decode("latin-1")
    assert written.startswith("# -*- coding: latin-1 -*-\r\n") and written.count("\n") == written.count("\r\n")
    assert written.endswith("\r\n\t\treturn layer.weight.norm().item()  # gr\xf6\xdfe")
    assert zeroscope.fix("train.py", 2).outcome == "nothing to fix"


def test_the_next_edit_is_tried_when_the_first_fails():
    found = fix("""
        TRAINED
        for layer in (model.head, nn.Linear(2, 5)):
            print(1 / layer.weight.numel())
    """)
    assert found.outcome == "proven" and 'getattr(layer.weight, "ds_numel"' in found.diff, found


def test_a_clean_program_that_computes_something_else_is_no_patch():
    found = fix("""
        TRAINED
        model.head.bias.data.fill_(1.0 + rank)
        print(train())
    """)
    assert (found.outcome, found.diff) == ("declined", ""), found
    assert "differs from the original run unsharded" in found.patch.not_shown[0]
    with pytest.raises(zeroscope.LaunchError, match="no patch to write"):
        found.write()


def test_a_fault_that_no_edit_mends_is_declined_with_its_reason_and_the_file_untouched(capsys):
    source = Fixable("TRAINED\nprint(model.head.bias.sum().item())\nraise ValueError('mine')\n", ()).source
    Path("train.py").write_text(source)
    assert main(["fix", "--write", "-n", "2", "train.py"]) == 1
    told = " ".join(capsys.readouterr().out.split())
    assert "fix: no patch" in told and "ValueError: mine" in told and "the program's own" in told
    assert Path("train.py").read_text() == source


def test_where_the_fault_is_one_unsharded_too_the_proof_says_so():
    found = fix("""
        model = Net()
        START
        model.head = nn.Linear(9, 5)
        print(train())
    """)
    assert found.outcome == "proven" and "is no reference" in found.patch.not_shown[0], found
    assert [text for text in found.patch.shown if "equals the original" in text] == []
    assert "equals itself run unsharded" in found.patch.shown[1]


def test_a_function_that_only_rank_0_calls_gets_a_proven_patch():
    found = fix(FIXABLE["a save in a function that only rank 0 calls"].body)
    assert found.outcome == "proven" and "equals the original" in found.patch.shown[1], found

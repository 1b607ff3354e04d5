"""The lessons assert their own claims, so executing them tests them. The saved copies must read well as they are."""

import base64
import getpass
import gzip
import json
import re
import socket
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

import zeroscope
from notebooks.execute import LESSONS, execute
from tests.support.synthetic import synthetic
from zeroscope.api.trace import Trace

REPOSITORY = Path(__file__).parents[3]
QUICK = LESSONS[0], LESSONS[2], LESSONS[5]
STALE = "the saved outputs are older than the code: run `python notebooks/execute.py`"
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs_of(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def texts_of(notebook):
    return [output.get("text") or output.data["text/plain"] for output in outputs_of(notebook)]


def advice_in(texts):
    """The titles, reasons and advice of the reports among these texts. Figures and line breaks may vary."""
    parts = re.findall(
        r"^(?:(?:error|warning)\[.*?(?=^ *-->|^$)| *= why .*?(?=^ *\|$|^$)|help: .*?^$)", "\n".join(texts), re.S | re.M
    )
    return [re.sub(r"\d[\d,.]*", "N", " ".join(part.split())) for part in parts]


def assert_fit_to_publish(notebook):
    """It needs no script or kernel, is small, and holds nothing of the machine that executed it."""
    nbformat.validate(notebook)
    assert len(json.dumps(notebook)) < 400_000
    assert "widgets" not in notebook.metadata
    readable = []
    for output in outputs_of(notebook):
        assert output.output_type != "error"
        data = output.get("data") or {"text/plain": output.text}
        assert "application/vnd.jupyter.widget-view+json" not in data
        if "application/vnd.zeroscope+json" in data:
            assert "<pre>" in data["text/html"] and "<img" in data["text/html"]
            trace = base64.b64decode(data["application/vnd.zeroscope+json"]["document"])
            readable.append(json.dumps(json.loads(gzip.decompress(trace))))
        readable += [re.sub(r"base64,[\w+/=]+", "", text) for kind, text in data.items() if kind.startswith("text/")]
    text = "\n".join(readable)
    assert readable and "<script" not in text and "<svg" not in text
    assert not re.findall(r"(?<![\w.<-])/(?:home|Users|root|tmp|var|usr|opt|private)/\S*", text)
    assert not [place for place in (sys.prefix, str(REPOSITORY)) if f"{place}/" in text]
    assert not re.findall(rf"\b{re.escape(getpass.getuser())}@|\b{re.escape(socket.gethostname())}:\d", text)


@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem, marks=[] if path in QUICK else pytest.mark.slow) for path in LESSONS]
)
def test_a_lesson_executes_and_its_claims_hold(path):
    notebook = execute(path)
    assert any("assert " in cell.source for cell in code_cells(notebook))
    assert_fit_to_publish(notebook)
    assert advice_in(texts_of(nbformat.read(path, as_version=4))) == advice_in(texts_of(notebook)), STALE


@each_lesson
def test_a_saved_report_gives_the_advice_that_its_trace_gets_today(path, tmp_path):
    for output in outputs_of(nbformat.read(path, as_version=4)):
        if payload := output.get("data", {}).get("application/vnd.zeroscope+json"):
            (file := tmp_path / "saved.zeroscope.json.gz").write_bytes(base64.b64decode(payload["document"]))
            assert advice_in([output.data["text/plain"]]) == advice_in([zeroscope.load(file).report()]), STALE


def test_advice_is_found_in_a_report():
    assert advice_in([Trace(*synthetic()).report()])[:3] == [
        "error[unguarded-read]: `blocks.Nup.weight` was used while partitioned",
        "= why No hook ran for `blocks.Nup.weight`.",
        "help: Gather it first. | with GatheredParameters(weight): #",
    ]


@each_lesson
def test_a_lesson_is_saved_after_one_whole_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert_fit_to_publish(notebook)


@each_lesson
def test_a_lesson_is_in_the_index_and_its_links_lead_somewhere(path):
    assert f"(../notebooks/{path.name})" in (REPOSITORY / "docs" / "lessons.md").read_text()
    text = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
    links = re.findall(r"\]\(([\w./-]+\.(?:ipynb|md|png))\)", text)
    assert links and [link for link in links if not (path.parent / link).exists()] == []
    assert not [link for link in links if ".." in link], "`jupyter lab notebooks` serves nothing above that folder"


def test_a_false_claim_fails_its_lesson(tmp_path):
    path = tmp_path / "false.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("assert 2 + 14 == 12")]), path)
    with pytest.raises(CellExecutionError, match="AssertionError"):
        execute(path)

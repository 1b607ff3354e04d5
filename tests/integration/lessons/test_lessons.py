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

from notebooks.execute import LESSONS, execute

REPOSITORY = Path(__file__).parents[3]
QUICK = LESSONS[0], LESSONS[2]
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def assert_fit_to_publish(notebook):
    """It needs no script or kernel, is small, and holds nothing of the machine that executed it."""
    nbformat.validate(notebook)
    assert len(json.dumps(notebook)) < 400_000
    assert "widgets" not in notebook.metadata
    readable = []
    for output in (output for cell in code_cells(notebook) for output in cell.outputs):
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

"""Executes the lessons, and saves them with outputs that need no script or kernel and tell nothing of this machine."""

from __future__ import annotations

import argparse
import base64
import gzip
import re
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

LESSONS = sorted(Path(__file__).parent.glob("*.ipynb"), key=lambda path: int(path.name.partition("-")[0]))
_CHECKOUT = f"{Path(__file__).resolve().parents[1]}/"
_REPORT = "application/vnd.zeroscope+json"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_SCRIPT = re.compile(r"<script\b.*?</script>", re.DOTALL)
_CHATTER = re.compile(r"<details><summary[^>]*>[^<]* of library chatter</summary>.*?</details>", re.DOTALL)
_LOGGED = re.compile(r"^\[[\d:, -]+\] \[(?:INFO|WARNING)\] .*\n", re.MULTILINE)
_INSTALLED = re.compile(r"/[^\s\"'<>&]*/(?=(?:site|dist)-packages/|lib/python3[\d.t]*/(?!site-|dist-))")


def execute(path: Path) -> NotebookNode:
    """Runs a lesson in a new kernel and an empty folder. A cell that fails raises `CellExecutionError`."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=240, record_timing=False).execute(cwd=folder)
    notebook.metadata.language_info = {"name": "python"}
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in map(_for_reading, cell.outputs) if output is not None]
    return notebook


def _for_reading(output: NotebookNode) -> NotebookNode | None:
    if output.output_type == "stream":
        # What libraries warn of when the kernel imports them depends on the machine.
        output.text = _LOGGED.sub("", output.text)
        return output if output.name == "stdout" and output.text else None
    data = output.data
    if _WIDGET in data or data.get("text/plain") == "":
        return None
    if "text/html" in data:
        # Each report carries a copy of the viewer for hosts without the extension, and GitHub would not run it.
        data["text/html"] = _CHATTER.sub("", _SCRIPT.sub("", data["text/html"]))
    if _REPORT in data:
        # The trace holds the ranks' output, where a warning can name a file of an editable install.
        document = gzip.decompress(base64.b64decode(data[_REPORT]["document"])).replace(_CHECKOUT.encode(), b"")
        data[_REPORT]["document"] = base64.b64encode(gzip.compress(document, mtime=0)).decode()
    for kind in {"text/html", "text/plain"} & data.keys():
        data[kind] = "".join(
            piece if piece.startswith("<img") else _INSTALLED.sub("", piece).replace(_CHECKOUT, "")
            for piece in re.split(r"(<img [^>]*>)", data[kind])
        )
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    numbers = range(1, len(LESSONS) + 1)
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="the lessons to execute; default: all")
    chosen = parser.parse_args().numbers or numbers
    if wrong := [number for number in chosen if number not in numbers]:
        parser.error(f"there is no lesson {wrong[0]}; they run from 1 to {len(LESSONS)}")
    for path in (LESSONS[number - 1] for number in chosen):
        began = time.monotonic()
        nbformat.write(execute(path), path)
        print(f"{path.name}: {time.monotonic() - began:.0f} s, {path.stat().st_size / 1000:.0f} kB", flush=True)


if __name__ == "__main__":
    main()

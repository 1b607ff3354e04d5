"""What every host hands the viewer: the packed trace, and the reports that only Python can write."""

from __future__ import annotations

import base64
import gzip
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from zeroscope.trace.catalog import Record
from zeroscope.trace.run import Run


class Report(Record, frozen=True):
    format: str
    text: str


class ViewerPayload(Record, frozen=True):
    """The document and the reports are base64 of gzip: a notebook is indented JSON, in which they would swell."""

    document: str = ""
    note: str = ""
    """Says what was left out, when the document is only a part of the run."""
    reports: tuple[Report, ...] = ()


def pack(data: bytes | str) -> str:
    return base64.b64encode(gzip.compress(data.encode() if isinstance(data, str) else data, 6, mtime=0)).decode()


@cache
def asset(name: Literal["viewer.js", "plotly.js", "page.html"]) -> str:
    """A built file, from the JupyterLab extension. Its manifest has the scripts' names, which hold a hash."""
    extension = files("zeroscope").joinpath("labextension")
    scripts = msgspec.json.decode(extension.joinpath("package.json").read_bytes())["zeroscope"]["scripts"]
    return extension.joinpath("static", scripts.get(name, name)).read_text("utf-8")


def count_events(run: Run) -> int:
    return sum(len(rank.rows) for rank in run.ranks)


def as_script(payload: ViewerPayload) -> str:
    """JSON that nothing in it can break out of, between script tags."""
    return msgspec.json.encode(payload).decode().replace("<", "\\u003c")

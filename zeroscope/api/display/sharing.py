"""What the Share menu asks of a kernel, through `labextension/src/lab/python.ts`. All data is base64 of gzip."""

from __future__ import annotations

import base64
from collections import defaultdict
from typing import Final

from zeroscope.report import html, markdown, perfetto, privacy, svg
from zeroscope.report.viewer_payload import pack
from zeroscope.trace import file
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Verdict

_RENDERERS: Final = {"html": html.render, "markdown": markdown.render, "perfetto": perfetto.render, "svg": svg.render}
_MOST_KEPT: Final = 4
_KEY_CHARACTERS: Final = 32
"""A packed trace ends with its checksum and its length."""

_kept: dict[str, tuple[Run, Verdict]] = {}
_received: defaultdict[str, list[str]] = defaultdict(list)


def keep(excerpt: str, run: Run, verdict: Verdict) -> None:
    """Hold on to a run of which an output has only this packed excerpt. Older runs make room."""
    key = excerpt[-_KEY_CHARACTERS:]
    _kept.pop(key, None)
    _kept[key] = run, verdict
    for older in list(_kept)[:-_MOST_KEPT]:
        del _kept[older]


def whole(excerpt_end: str) -> str:
    """The trace file of a kept run, or nothing."""
    found = _kept.get(excerpt_end[-_KEY_CHARACTERS:])
    return pack(file.encode(*found)) if found else ""


def receive(request: str, piece: str) -> str:
    """A trace file comes in pieces, as a Jupyter server limits the size of a message to a kernel."""
    _received[request].append(piece)
    return ""


def report(request: str, format: str) -> str:
    """Render the trace file that was received. Its stored findings are kept, because the viewer shows those."""
    run, verdict = file.decode(base64.b64decode("".join(_received.pop(request))))
    return pack(_RENDERERS[format](*privacy.scrub(run, verdict)).encode(errors="backslashreplace"))

"""The standalone page: the whole viewer and the trace in one HTML file that makes no request."""

from __future__ import annotations

import re
from functools import cache
from html import escape
from typing import Final

from zeroscope.report import markdown, perfetto, svg, text
from zeroscope.report.pieces import summary
from zeroscope.report.viewer_payload import Report, ViewerPayload, as_script, asset, count_events, pack
from zeroscope.trace.file import encode
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Verdict

_PERFETTO_EVENTS: Final = 10_000
"""A longer run's Perfetto file would outweigh its trace, so its page does not offer one."""


@cache
def _plotly() -> str:
    return pack(asset("plotly.js"))


def render(run: Run, verdict: Verdict) -> str:
    renderers = {"markdown": markdown.render, "svg": svg.render}
    if count_events(run) <= _PERFETTO_EVENTS:
        renderers["perfetto"] = perfetto.render
    reports = tuple(Report(name, pack(write(run, verdict))) for name, write in renderers.items())
    headline = verdict.findings[0].title.replace("`", "")[:200] if verdict.findings else summary.tally(verdict)
    parts = {
        "title": escape(f"{headline} · zeroscope"),
        "fallback": f"<pre>{escape(text.render(run, verdict))}</pre>",
        "document": pack(encode(run, verdict)),
        "envelope": as_script(ViewerPayload(reports=reports)),
        "plotly": _plotly(),
        "viewer": asset("viewer.js"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], asset("page.html"))

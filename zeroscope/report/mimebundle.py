"""A cell's output, in three forms: for the JupyterLab extension, as HTML for other hosts, and as plain text."""

from __future__ import annotations

import base64
from functools import cache
from html import escape
from typing import Any, Final

import msgspec

from zeroscope.analysis.reduce.excerpt import excerpt
from zeroscope.formatting import counted
from zeroscope.report import markdown, svg, text
from zeroscope.report.viewer_payload import Report, ViewerPayload, as_script, asset, count_events, pack
from zeroscope.trace.file import encode
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Verdict

MIME: Final = "application/vnd.zeroscope+json"
ROOM: Final = 1_900_000
"""For the packed trace. The output holds it twice, beside the rest, and must stay under 5 MB."""
_LONGEST_TEXT: Final = 30_000
_HOPELESS: Final = 2_000_000
"""Events. So many never fit, and are not packed to find that out."""
_EXCERPTS: Final = (256_000, 64_000, 16_000, 4_000)
_WHERE: Final = "For all of it, open the trace file that `-o FILE` or `trace.save(FILE)` writes."
_SHARE: Final = "For all of it, use Share while this kernel runs, or `-o FILE` or `trace.save(FILE)`."


@cache
def _loader() -> str:
    """Every output carries the viewer, so it travels packed."""
    return f"""(async (here, packed) => {{
  const bytes = new Blob([Uint8Array.from(atob(packed), (char) => char.charCodeAt(0))]);
  const source = await new Response(bytes.stream().pipeThrough(new DecompressionStream("gzip"))).text();
  const script = Object.assign(document.createElement("script"), {{ textContent: "(" + source + ")().embed();" }});
  if (here?.parentNode) here.before(script);
  else document.head.append(script);
}})(document.currentScript, "{pack(asset("viewer.js"))}");"""


def _fitted(run: Run, verdict: Verdict, room: int) -> tuple[str, str]:
    """The most of the run that fits, packed, and a note on what is missing. Empty if no part of it fits."""
    total = count_events(run)
    if total < _HOPELESS and len(packed := pack(encode(run, verdict))) <= room:
        return packed, ""
    for events in _EXCERPTS:
        part, its_verdict = excerpt(run, verdict, events)
        if len(packed := pack(encode(part, its_verdict))) <= room:
            counts = (
                (min(count_events(part), total), total, "event"),
                (len(part.ranks), len(run.ranks), "rank"),
                (len(its_verdict.findings), len(verdict.findings), "finding"),
                (len(part.output), len(run.output), "printed line"),
                (len(part.catalog.sources), len(run.catalog.sources), "source file"),
            )
            held = ", ".join(f"{kept:,} of {counted(whole, noun)}" for kept, whole, noun in counts if kept < whole)
            return packed, (
                f"to keep the notebook small, this output holds {held or 'a part'}: the start, the end and what lies "
                f"around the findings. Its event numbers are its own. {_SHARE}"
            )
    return "", f"This run is too large for a viewer in the notebook. {_WHERE}"


def mimebundle(run: Run, verdict: Verdict, room: int = ROOM) -> dict[str, Any]:
    plain = text.render(run, verdict)
    if len(plain) > _LONGEST_TEXT:
        plain = f"{plain[:_LONGEST_TEXT]}\n... print(trace) gives the rest.\n"
    drawing = svg.render(run, verdict)
    document, note = _fitted(run, verdict, room)
    # What GitHub shows. It strips scripts, styles and inline SVG, and keeps these two.
    still = (
        f"<pre><code>{escape(plain)}</code></pre>\n"
        f'<img alt="The timeline and the module tree" width="{svg.WIDTH}" style="max-width: 100%" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}">'
    )
    if not document:
        return {"text/html": f"<p>{escape(note)}</p>\n{still}", "text/plain": plain}
    reports = (Report("markdown", pack(markdown.render(run, verdict))), Report("svg", pack(drawing)))
    payload = ViewerPayload(document, note, reports)
    page = (
        f'<div data-zeroscope="cell">\n{still}\n'
        f'<script type="application/json" class="zeroscope-envelope">{as_script(payload)}</script>\n</div>\n'
        f"<script>{_loader()}</script>"
    )
    return {MIME: msgspec.json.decode(msgspec.json.encode(payload)), "text/html": page, "text/plain": plain}

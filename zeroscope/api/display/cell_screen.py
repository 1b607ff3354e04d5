"""Shows a run's output and status in one notebook output, which is redrawn a few times a second at most."""

from __future__ import annotations

import html
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from zeroscope.analysis.explain.formatting import counted
from zeroscope.api.display.screen import Screen, label, status_lines
from zeroscope.launch.supervisor.progress import Status
from zeroscope.trace.run import Line

_REDRAW_SECONDS = 0.25
_LIVE_LINES = 200
_BLOCK = "margin:0;font-size:var(--jp-code-font-size,13px);line-height:1.35;white-space:pre-wrap;background:none"
_FAINT = "color:var(--jp-ui-font-color2,#777)"


def _traceback_end(lines: Sequence[Line], start: int) -> int | None:
    """The index of the line that names the exception, if a traceback starts here."""
    if lines[start].text != "Traceback (most recent call last):":
        return None
    for end in range(start + 1, len(lines)):
        if lines[end].ranks != lines[start].ranks:
            return None
        if not lines[end].text.startswith(" "):
            return end
    return None


def _rows(lines: Sequence[Line]) -> str:
    """A traceback folds into its last line, so that the report below it stays in sight."""
    width = max((len(label(line.ranks)) for line in lines), default=0)
    rows = [f'<span style="{_FAINT}">{label(line.ranks):<{width}}</span> {html.escape(line.text)}' for line in lines]
    parts, at = [], 0
    while at < len(lines):
        if (end := _traceback_end(lines, at)) is None:
            parts.append(f"{rows[at]}\n")
        else:
            summary = f'<summary style="cursor:pointer">{rows[end]}</summary>'
            parts.append(f"<details>{summary}{'<br>'.join(rows[at : end + 1])}</details>")
        at = (at if end is None else end) + 1
    return "".join(parts)


def output_html(lines: Sequence[Line], status: Sequence[str] = (), chatter: bool = False) -> str:
    shown = [line for line in lines if chatter or not line.chatter]
    folded = [line for line in lines if line.chatter and not chatter]
    # A reversed column keeps a long output scrolled to its end with no script.
    scroll = "max-height:28em;overflow:auto;display:flex;flex-direction:column-reverse"
    parts = [f'<div style="{scroll}"><pre style="{_BLOCK};flex:none">{_rows(shown)}</pre></div>'] if shown else []
    if folded:
        title = f"{counted(len(folded), 'line')} of library chatter"
        summary = f'<summary style="{_FAINT};cursor:pointer;font-size:12px">{title}</summary>'
        parts.append(f'<details>{summary}<pre style="{_BLOCK}">{_rows(folded)}</pre></details>')
    if status:
        text = html.escape("\n".join(status))
        parts.append(f'<pre style="{_BLOCK};color:var(--jp-brand-color1,#1976d2)">{text}</pre>')
    # The class keeps MathJax from reading dollar signs in the output as formulas.
    return f'<div class="zeroscope-output tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class CellScreen(Screen):
    def __init__(self, chatter: bool = False) -> None:
        self._chatter = chatter
        self._recent: deque[Line] = deque(maxlen=_LIVE_LINES)
        self._handle: Any = None
        self._drawn_at = 0.0
        self._drawn: dict[str, str] = {}

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        self._recent += lines
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw([*self._recent, *unfinished], status_lines(status))

    def rest(self, whole: Sequence[Line]) -> None:
        self._draw(whole, ())

    def _draw(self, lines: Sequence[Line], status: Sequence[str]) -> None:
        plain = [f"{label(line.ranks)} {line.text}" for line in lines if self._chatter or not line.chatter]
        bundle = {"text/html": output_html(lines, status, self._chatter), "text/plain": "\n".join([*plain, *status])}
        if bundle != self._drawn:
            self._drawn, self._drawn_at = bundle, time.monotonic()
            self._show(bundle)

    def _show(self, bundle: dict[str, str]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

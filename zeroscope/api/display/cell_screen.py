"""Shows a run's output and status in one notebook output, which is redrawn a few times a second at most."""

from __future__ import annotations

import html
import re
import time
from collections import deque
from collections.abc import Sequence

from zeroscope.api.display.cell_output import CellOutput
from zeroscope.api.display.output_filter import OutputFilter
from zeroscope.api.display.screen import Screen, label, status_lines
from zeroscope.formatting import counted
from zeroscope.launch.supervisor.progress import Status
from zeroscope.launch.supervisor.supervisor import Supervisor
from zeroscope.trace.output_values import OutputValues
from zeroscope.trace.run import Line

_REDRAW_SECONDS = 0.25
_REPEAT_SECONDS = 3.0
"""A status that has not changed is sent again so often, for a page that was reloaded."""
_LIVE_LINES = 200
_BLOCK = "margin:0;font-size:var(--jp-code-font-size,13px);line-height:1.35;white-space:pre-wrap;background:none"
_FAINT = "color:var(--jp-ui-font-color2,#777)"
_MARKED = re.compile(r"<secret>|<address>|\.\.\.")
"""Matches a line from which more than a path or a name was removed."""
_NOTE = (
    f'<div style="{_FAINT};font-size:12px">Secrets, addresses and tensor values are left out of what the notebook '
    "saves. <code>%%zeroscope --unfiltered</code> keeps them.</div>"
)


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
    """A notebook can be saved at any moment, so every redraw is filtered, unless `unfiltered` is asked for.

    The whole text travels beside it as transient data, which no front end saves and the JupyterLab extension shows.
    """

    def __init__(self, chatter: bool = False, unfiltered: bool = False) -> None:
        self._chatter = chatter
        self._filter = None if unfiltered else OutputFilter()
        self._values = OutputValues()
        self._recent: deque[Line] = deque(maxlen=_LIVE_LINES)
        self._without_values: deque[Line] = deque(maxlen=_LIVE_LINES)
        self.output = CellOutput()
        self.saved_html = ""
        self._whole: Sequence[Line] = ()
        self._notes: list[str] = []
        self._drawn_at = 0.0
        self._drawn: object = None

    def watch(self, supervisor: Supervisor) -> None:
        super().watch(supervisor)
        if self._filter is not None:
            self._filter.watch(supervisor)

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        self._recent += lines
        if self._filter is not None:  # Some of the lines may scroll away before the next redraw.
            self._filter.learn_from(lines)
        self._without_values += self._values.hide(lines)
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            without_values = [*self._without_values, *self._values.hide(unfinished, final=False)]
            self._draw([*self._recent, *unfinished], without_values, status_lines(status), running=True)

    def rest(self, whole: Sequence[Line]) -> None:
        self._whole = whole
        self._draw(list(whole), list(OutputValues().hide(whole)), [*self._missed(), *self._notes])

    def note(self, sentence: str) -> None:
        self._notes.append(sentence)
        self.rest(self._whole)

    def make_way(self) -> CellOutput:
        """Hand over the current output. The next redraw makes a new output further down the cell."""
        given, self.output, self._drawn = self.output, CellOutput(), None
        return given

    def _draw(self, lines: list[Line], without_values: list[Line], status: list[str], running: bool = False) -> None:
        safe, safe_status = self._filter.output(without_values, status) if self._filter else (lines, status)
        is_due = running and time.monotonic() - self._drawn_at >= _REPEAT_SECONDS
        if (drawn := (lines, status, safe)) == self._drawn and not is_due:
            return
        plain = [f"{label(line.ranks)} {line.text}" for line in safe if self._chatter or not line.chatter]
        page, transient = output_html(safe, safe_status, self._chatter), {}
        if (safe, safe_status) != (lines, status):
            transient = {"zeroscope": {"key": self.output.key, "html": output_html(lines, status, self._chatter)}}
            lost = any(_MARKED.search(new.text) for old, new in zip(lines, safe, strict=True) if new != old)
            page = f'<zeroscope-filtered data-key="{self.output.key}">{page}{_NOTE * lost}</zeroscope-filtered>'
        self.output.draw({"text/html": page, "text/plain": "\n".join([*plain, *safe_status])}, transient, running)
        self._drawn, self._drawn_at, self.saved_html = drawn, time.monotonic(), page

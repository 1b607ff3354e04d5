"""The viewer as a widget, whose cursor and selection Python can read, set and observe."""

from __future__ import annotations

import gzip
from collections import Counter
from typing import Any, Final

import traitlets
from anywidget import AnyWidget

from zeroscope.analysis.state import Snapshot, state_at
from zeroscope.report import html, markdown, perfetto, svg
from zeroscope.report.pieces import summary
from zeroscope.report.viewer_payload import asset
from zeroscope.trace.catalog import Parameter
from zeroscope.trace.file import encode
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Severity, Verdict

_REPORTS: Final = {"html": html.render, "markdown": markdown.render, "svg": svg.render, "perfetto": perfetto.render}


def _paths(weight: Parameter) -> list[str]:
    return [f"{name} (replaced)" if weight.replaced else name for name in weight.names or (weight.key,)]


def _names(run: Run) -> dict[str, str]:
    """From each way to name a module or weight to the way that the viewer does."""
    catalog = run.catalog
    paths = [(module.model, module.path) for module in catalog.modules]
    paths += [(weight.model, name) for weight in catalog.parameters for name in _paths(weight)]
    both = [(f"{catalog.models[model].label}:{path}", path or catalog.models[model].label) for model, path in paths]
    seen = Counter(short for _, short in both)
    return {name: short if seen[short] == 1 else long for long, short in reversed(both) for name in (long, short)}


class Viewer(AnyWidget):
    _esm = f"{asset('viewer.js')}\nexport default zeroscopeViewer().widget;"
    _trace = traitlets.Bytes().tag(sync=True)

    cursor: Any = traitlets.Tuple(traitlets.Int(), traitlets.Int(), default_value=None, allow_none=True).tag(sync=True)
    """`(rank, position)` of an event."""
    selection = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    """A weight's or a module's dotted name; `Model:name` where two models share it."""
    finding = traitlets.Int(None, allow_none=True).tag(sync=True)
    """An index into the findings. Setting it moves the cursor and the selection too."""
    in_panel = traitlets.Bool(False).tag(sync=True)
    """It stands below the controls of a paused run, so its timeline comes first."""
    followed = traitlets.Unicode("").tag(sync=True)
    """The name of a weight that is selected again whenever the run has grown."""

    def __init__(self, run: Run, verdict: Verdict) -> None:
        self._run, self._verdict = run, verdict
        super().__init__(_trace=gzip.compress(encode(run, verdict), 1, mtime=0))
        self.on_msg(self._answer)
        if verdict.findings and verdict.findings[0].severity is not Severity.NOTE:
            self.finding = 0

    def show(self, run: Run, verdict: Verdict) -> None:
        """Replace the run, as it grows. The reader keeps their place, unless there is a new finding or a pause."""
        self._run, self._verdict = run, verdict
        self._trace = gzip.compress(encode(run, verdict), 1, mtime=0)

    @property
    def state(self) -> Snapshot:
        """Every weight's state at the cursor."""
        return state_at(self._run, *(self.cursor or ()))

    def __repr__(self) -> str:
        return f"<Viewer: {summary.tally(self._verdict)}; {summary.setting(self._run)}>"

    def _from_browser(self, name: str) -> bool:
        """The browser may still be showing the run before this one, so what it says is not refused."""
        return name in self._property_lock

    @traitlets.validate("cursor")
    def _check_cursor(self, proposal: Any) -> Any:
        if proposal.value is None or self._from_browser("cursor"):
            return proposal.value
        try:
            return proposal.value[0], state_at(self._run, *proposal.value).position
        except LookupError as error:
            raise traitlets.TraitError(str(error)) from None

    @traitlets.validate("selection")
    def _check_selection(self, proposal: Any) -> Any:
        if proposal.value is None or self._from_browser("selection"):
            return proposal.value
        if (name := _names(self._run).get(proposal.value)) is None:
            raise traitlets.TraitError(f"the trace has no weight or module named {proposal.value}")
        return name

    @traitlets.validate("finding")
    def _check_finding(self, proposal: Any) -> Any:
        count = len(self._verdict.findings)
        if proposal.value is None or self._from_browser("finding") or 0 <= proposal.value < count:
            return proposal.value
        raise traitlets.TraitError(f"the trace has no finding {proposal.value}: it has {count}")

    @traitlets.observe("finding")
    def _follow_finding(self, change: Any) -> None:
        """So that the next line of Python sees the move, with no wait for the browser."""
        if change.new is None or self._from_browser("finding"):
            return
        finding = self._verdict.findings[change.new]
        for moment in finding.moments[:1]:
            self.cursor = moment.rank, moment.position
        for weight in (self._run.catalog.parameters[number] for number in finding.parameter_ids[:1]):
            self.selection = f"{self._run.catalog.models[weight.model].label}:{_paths(weight)[0]}"

    def _answer(self, _: object, request: dict[str, Any], buffers: object) -> None:
        wanted = request.get("wanted")
        if wanted == "plotly":
            text = asset("plotly.js")
        elif wanted in _REPORTS:
            text = _REPORTS[wanted](self._run, self._verdict)
        else:
            self.send({"id": request.get("id"), "error": f"there is no report called {wanted}"})
            return
        self.send({"id": request.get("id")}, [gzip.compress(text.encode(), 1)])

"""The `Trace` that users hold, and `load`."""

from __future__ import annotations

import importlib
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from zeroscope.analysis.migration import migrate
from zeroscope.analysis.state import Snapshot, state_at
from zeroscope.readers.flight_recorder import is_dump
from zeroscope.readers.folders import read_unrecorded
from zeroscope.report import privacy, text
from zeroscope.report.dataframes import Events, Parameters
from zeroscope.report.pieces import summary
from zeroscope.trace import file
from zeroscope.trace.run import Run
from zeroscope.trace.streams.discovery import read_folders
from zeroscope.trace.streams.stream import is_stream
from zeroscope.trace.verdict import Checklist, Finding, MemoryAccount, Verdict
from zeroscope.trace.verification import Verification

if TYPE_CHECKING:
    from zeroscope.api.comparison import Comparison
    from zeroscope.report.charts import Charts
    from zeroscope.report.widget import Viewer

_RENDERERS: Final = {
    "text": "text",
    "json": "json",
    "markdown": "markdown",
    "html": "html",
    "svg": "svg",
    "perfetto": "perfetto",
}
"""Each format's module in `zeroscope.report`, imported when it is asked for."""
_WIDGET_EVENTS: Final = 5_000_000
"""Up to this many, a widget gets every step, so that its cursor is a position in `Trace.events`."""


def _analyze(run: Run) -> Verdict:
    from zeroscope.analysis.analyze import analyze
    from zeroscope.fixing.advice import with_edit

    return analyze(run, with_edit)


class Trace:
    """A run and what was found in it. It displays itself in a notebook, and `print` gives the report."""

    def __init__(self, run: Run, verdict: Verdict | None = None) -> None:
        self.run = run
        self.verdict = _analyze(run) if verdict is None else verdict

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The root cause first, notes last."""
        return self.verdict.findings

    @property
    def verification(self) -> Verification | None:
        """The result of `verify=True`: its `outcome`, a `summary` and the `first` difference."""
        return self.run.about.verification

    @property
    def memory(self) -> MemoryAccount | None:
        """The result of `dry=True`: a rank's `peak_bytes`, its `parts`, and whether that `fits`."""
        return self.verdict.memory

    @property
    def checklist(self) -> Checklist | None:
        """The result of `rehearse=True`: its `checks`, one for each stage, and the lines that `never_ran`."""
        return self.verdict.checklist

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.run)

    @cached_property
    def events(self) -> Events:
        return Events(self.run)

    @cached_property
    def charts(self) -> Charts:
        from zeroscope.report.charts import Charts

        return Charts(self.run, self.memory)

    def state_at(
        self, rank: int = 0, position: int | None = None, *, time: int | None = None, step: int | None = None
    ) -> Snapshot:
        """Every weight's state on a rank just after an event, at a time (microseconds), after a step or at the end."""
        return state_at(self.run, rank, position, time=time, step=step)

    def compare(self, other: Trace | str | os.PathLike[str]) -> Comparison:
        """How another run (B) differs from this one (A)."""
        from zeroscope.api.comparison import Comparison

        second = other if isinstance(other, Trace) else load(other)
        return Comparison.of(privacy.scrub(self.run, self.verdict), privacy.scrub(second.run, second.verdict))

    @cached_property
    def _compacted(self) -> tuple[Run, Verdict]:
        from zeroscope.analysis.reduce.steps import compact

        return compact(self.run, self.verdict)

    def _shared(self, redact: bool = False) -> tuple[Run, Verdict]:
        """The copy to export: private text is masked, and a long run is shortened to the steps that matter."""
        return privacy.scrub(*self._compacted, redact)

    def save(self, path: str | os.PathLike[str], redact: bool = False) -> Path:
        """Write a trace file that is safe to share, gzipped when the name ends in `.gz`."""
        target = Path(path).expanduser()
        file.save(target, *self._shared(redact))
        return target

    def report(self, format: str = "text", redact: bool = False, *, color: bool = False, width: int = 100) -> str:
        """A report that is safe to share: `text`, `json`, `markdown`, `html`, `svg` or `perfetto`."""
        if format not in _RENDERERS:
            raise ValueError(f"unknown format {format!r}; choose from {', '.join(_RENDERERS)}")
        shows_events = format in ("html", "svg", "perfetto")
        shared = self._shared(redact) if shows_events else privacy.scrub(self.run, self.verdict, redact)
        if format == "text":
            return text.render(*shared, color, width)
        rendered: str = importlib.import_module(f"zeroscope.report.{_RENDERERS[format]}").render(*shared)
        return rendered

    def widget(self) -> Viewer:
        """The viewer as a widget, whose cursor and selection Python can read and set."""
        from zeroscope.report.widget import Viewer

        whole = sum(len(rank.rows) for rank in self.run.ranks) <= _WIDGET_EVENTS
        return Viewer(*(privacy.scrub(self.run, self.verdict) if whole else self._shared()))

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, Any]:
        from zeroscope.report.mimebundle import MIME, mimebundle

        shared = self._shared()
        bundle = mimebundle(*shared)
        if bundle.get(MIME, {}).get("note"):
            from zeroscope.api.display.sharing import keep

            keep(bundle[MIME]["document"], *shared)
        return bundle

    def __str__(self) -> str:
        return text.render(self.run, self.verdict)

    def __repr__(self) -> str:
        return f"<Trace: {summary.tally(self.verdict)}; {summary.setting(self.run)}>"


def write_report(trace: Trace, path: Path, format: str, redact: bool = False) -> None:
    file.write_atomically(path, trace.report(format, redact).encode(errors="backslashreplace"))


def update_widget(viewer: Viewer, trace: Trace) -> None:
    viewer.show(*privacy.scrub(trace.run, trace.verdict))


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str], run: str | None = None) -> Trace:
    """Open a trace file, a shared page, or folders. The events are analysed by this version's rules.

    The folders hold the streams of `record`, the stacks of `attach`, or the dumps of PyTorch's flight recorder.
    Where the folders hold several runs, `run` names one: by the start of its id, or as `latest`.
    """
    paths = [Path(given).expanduser() for given in (path, *more)]
    if not more and not os.path.isdir(paths[0]) and not is_stream(paths[0]) and not is_dump(paths[0]):
        from zeroscope.analysis.reduce.excerpt import EXCERPT
        from zeroscope.analysis.reduce.steps import analyze_stored
        from zeroscope.fixing.advice import with_edit

        stored, verdict = file.load(paths[0])
        stored = migrate(stored)
        # Without the source lines the rules would do worse than they did, and an excerpt's gaps could look like faults.
        lacking = {privacy.REDACTED, EXCERPT} & set(stored.about.remarks)
        return Trace(stored, verdict if lacking else analyze_stored(stored, verdict, with_edit))
    if (unrecorded := read_unrecorded(paths, run)) is not None:
        return Trace(*privacy.scrub(unrecorded, _analyze(unrecorded)))
    merged, machines = read_folders(paths, run)
    merged = migrate(merged)
    return Trace(*privacy.scrub(merged, _analyze(merged), others=machines))

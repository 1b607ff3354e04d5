"""Fixes for a notebook's cells: `%%zeroscope --fix`, and what a report's button asks of the kernel."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Final

from zeroscope.api import shell
from zeroscope.api.display.screen import Screen
from zeroscope.api.fixing.search_screen import SearchScreen
from zeroscope.errors import LaunchError
from zeroscope.launch.plan import Plan
from zeroscope.launch.program.targets import Cell

if TYPE_CHECKING:
    from zeroscope.api.fixing.fix import Fix
    from zeroscope.api.trace import Trace
    from zeroscope.launch.supervisor.progress import Status
    from zeroscope.trace.run import Line

_MOST_KEPT: Final = 50
_MOST_BYTES: Final = 256 << 20
_STAGE_SECONDS: Final = 0.3


@dataclass
class _Ran:
    plan: Plan
    """It holds the notebook's variables as the run had them."""
    fix: Fix | None = None


_ran: dict[str, _Ran] = {}


def remember(run_id: str, plan: Plan, fix: Fix | None = None) -> None:
    """The latest run is always kept, and earlier ones while there is room."""
    _ran[run_id], size = _Ran(plan, fix), 0
    for age, (key, ran) in enumerate(reversed(list(_ran.items()))):
        size += len(ran.plan.program.pickled.data) if isinstance(ran.plan.program, Cell) else 0
        if age and (age >= _MOST_KEPT or size > _MOST_BYTES):
            del _ran[key]


def _search(plan: Plan, screen: Screen) -> Fix:
    from zeroscope.api.fixing.fix import find_fix

    stages = SearchScreen(screen)
    try:
        return find_fix(plan, stages.say, stages)
    finally:
        stages.close()


def fix_cell(plan: Plan, screen: Screen) -> Trace | None:
    """The original's trace with the patch. After an interrupt it has none, or is None if that run had not ended."""
    from zeroscope.api.fixing.fix import SearchInterrupted

    try:
        fix = _search(plan, screen)
    except KeyboardInterrupt as interrupt:
        shell.cancel_queued_cells()
        screen.note("The search for a fix was interrupted. Nothing was changed.")
        if not isinstance(interrupt, SearchInterrupted):
            return None
        remember(interrupt.original.run.about.run_id, plan)
        return interrupt.original
    remember(fix.trace.run.about.run_id, plan, fix)
    return fix.trace


class _ToReport(Screen):
    """Tells `labextension/src/lab/searches.ts` of the search's stage, by updating an output that no cell has."""

    def __init__(self, run_id: str) -> None:
        self._run_id, self._sent_at = run_id, 0.0

    def update(self, lines: Sequence[Line], unfinished: Sequence[Line], status: Status) -> None:
        from IPython.display import display

        if time.monotonic() - self._sent_at >= _STAGE_SECONDS:
            self._sent_at, stage = (
                time.monotonic(),
                {"zeroscope-search": {"run": self._run_id, "text": status.headline}},
            )
            display({"text/plain": ""}, raw=True, transient=stage, display_id=self._run_id, update=True)


def _fix_of(dotted_id: str) -> Fix:
    """The run's id comes with dots for its dashes."""
    if (ran := _ran.get(run_id := dotted_id.replace(".", "-"))) is None:
        raise LaunchError("it does not have this run. Run the cell again, with no --session, and then ask")
    if ran.fix is None:
        options = replace(ran.plan.options, breaks=(), keep_going=False)
        ran.fix = _search(replace(ran.plan, options=options), _ToReport(run_id))
    return ran.fix


def find(run_id: str) -> str:
    """For `labextension/src/lab/fixes.ts`, packed. Nothing saves it, so the source in it is not filtered."""
    from zeroscope.report.json import in_full
    from zeroscope.report.viewer_payload import pack

    fix = _fix_of(run_id)
    sources = [{"file": name, "before": fix.originals[name], "after": text} for name, text in fix.texts.items()]
    return pack(json.dumps({"patch": in_full(fix.patch), "sources": sources}))


def write_files(run_id: str) -> str:
    """The part of a patch that is in files which the cell imports."""
    return " ".join(_fix_of(run_id).write())

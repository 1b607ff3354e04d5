"""Fixes for a notebook's cells: `%%zeroscope --fix`, and what a report's button asks of the kernel."""

from __future__ import annotations

import html
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Final

from zeroscope.api import shell
from zeroscope.errors import LaunchError
from zeroscope.launch.plan import Plan

if TYPE_CHECKING:
    from zeroscope.api.fixing.fix import Fix

_MOST_KEPT: Final = 50


@dataclass
class _Ran:
    plan: Callable[[], Plan]
    """It packs the notebook's names anew, so that no copy of them is kept."""
    fix: Fix | None = None


_ran: dict[str, _Ran] = {}


def remember(run_id: str, plan: Callable[[], Plan], fix: Fix | None = None) -> None:
    _ran[run_id] = _Ran(plan, fix)
    for older in list(_ran)[:-_MOST_KEPT]:
        del _ran[older]


def fix_cell(plan: Callable[[], Plan]) -> Fix:
    from IPython.display import display

    from zeroscope.api.fixing.fix import find_fix

    handle = display({"text/plain": ""}, raw=True, display_id=True) if shell.in_notebook() else None

    def say(text: str) -> None:
        if handle is not None:
            page = f'<div class="tex2jax_ignore" style="color:var(--jp-brand-color1,#1976d2)">{html.escape(text)}</div>'
            handle.update({"text/plain": text, "text/html": page * bool(text)}, raw=True)

    try:
        fix = find_fix(plan(), say)
    finally:
        say("")
    remember(fix.trace.run.about.run_id, plan, fix)
    return fix


def _fix_of(run_id: str) -> Fix:
    """The id comes with dots for its dashes."""
    from zeroscope.api.fixing.fix import find_fix

    if (ran := _ran.get(run_id.replace(".", "-"))) is None:
        raise LaunchError("it does not have this run. Run the cell again, with no --session, and then ask")
    if ran.fix is None:
        plan = ran.plan()
        ran.fix = find_fix(replace(plan, options=replace(plan.options, breaks=(), keep_going=False)))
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

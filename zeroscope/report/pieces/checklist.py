"""A rehearsal's checklist, for a terminal."""

from __future__ import annotations

from zeroscope.formatting import counted
from zeroscope.report.pieces.terminal import Styler, shorten
from zeroscope.trace.verdict import Checklist, CheckResult

_STYLES = {CheckResult.PASSED: "good", CheckResult.FAILED: "error", CheckResult.NOT_REACHED: "warning"}
_INDENT = " " * 13


def blocks(checklist: Checklist, styler: Styler) -> list[list[str]]:
    checks = [styler.paint("rehearsal", "bold")]
    for check in checklist.checks:
        first, *rest = styler.wrap(check.detail, styler.width - 26)
        result = styler.paint(check.result, _STYLES[check.result]) + " " * (13 - len(check.result))
        checks += [f"  {check.stage:<11}{result}{first}".rstrip(), *(" " * 26 + line for line in rest)]
    changes = [line for label, text in checklist.changes for line in styler.hang(f"  {label:<11}", text, "gutter")]
    never_ran = [f"{frame.place}: {frame.text.strip()}" for frame in checklist.never_ran]
    never_ran += [f"and {counted(checklist.more_never_ran, 'more line')}"] if checklist.more_never_ran else []
    for index, text in enumerate(never_ran):
        lead = _INDENT if index else styler.paint("  never ran  ", "warning")
        changes.append(lead + styler.paint(shorten(text, styler.width - len(_INDENT))))
    return [checks, changes]

"""The sentences on a whole run that several formats share."""

from __future__ import annotations

from collections import Counter
from typing import Final

from zeroscope.analysis.words import counted
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Severity, Verdict

_ENDINGS: Final = {
    Ending.FINISHED: "finished",
    Ending.FAILED: "failed",
    Ending.DEADLOCK: "ended in a deadlock",
    Ending.HANG: "ended by --hang-after",
    Ending.TIMEOUT: "ended by --timeout",
    Ending.INTERRUPTED: "interrupted",
    Ending.UNKNOWN: "still running, or killed",
    Ending.PAUSED: "paused",
}
_DEVICES: Final = {"cpu": "CPU", "cuda": "CUDA"}


def setting(run: Run) -> str:
    """`2 ranks on CPU, finished after 4.2 s`."""
    about = run.about
    took = f" after {about.seconds:,.1f} s" if about.seconds else ""
    device = _DEVICES.get(about.device, about.device)
    return f"{counted(about.world_size, 'rank')} on {device}, {_ENDINGS[about.ending]}{took}"


def tally(verdict: Verdict) -> str:
    """`1 error, 2 notes, 1 ignored`, or that there is nothing of the first two kinds."""
    counts = Counter(finding.severity for finding in verdict.findings)
    parts = [counted(counts[severity], severity.value) for severity in Severity if counts[severity]]
    if not counts[Severity.ERROR] and not counts[Severity.WARNING]:
        parts.insert(0, "no errors or warnings" + (" in what was seen" if verdict.unseen else ""))
    if verdict.ignored:
        parts.append(f"{len(verdict.ignored):,} ignored")
    return ", ".join(parts)

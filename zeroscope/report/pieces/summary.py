"""The sentences on a run and its findings that several formats share."""

from __future__ import annotations

from collections import Counter
from typing import Final

from zeroscope.analysis.outside import coverage as outside
from zeroscope.formatting import counted, ranks_text
from zeroscope.report.pieces.terminal import shorten
from zeroscope.trace.catalog import Frame
from zeroscope.trace.events import Raised
from zeroscope.trace.run import Ending, Run
from zeroscope.trace.verdict import Finding, Severity, Verdict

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
_MOST_NAMES: Final = 4
_DEVICES: Final = {"cpu": "CPU", "cuda": "CUDA"}


def setting(run: Run) -> str:
    """`2 ranks on CPU, finished after 4.2 s`."""
    about = run.about
    if about.outside:
        return outside.setting(run)
    took = f" after {about.seconds:,.1f} s" if about.seconds else ""
    device = _DEVICES.get(about.device, about.device)
    limits = [detail for detail in run.catalog.details if isinstance(detail, Raised) and detail.is_limit]
    ending = _ENDINGS[about.ending]
    if about.rehearsal is not None and about.rehearsal.limit:
        ending = "stopped at a limit of the rehearsal"
    elif limits and limits[0].stopped_by_trial:
        ending = "stopped at a limit of the trial"
    elif limits:
        ending = "stopped at its limit" if about.dry else "stopped for want of a GPU"
    if about.dry is not None:
        return f"a dry run of {counted(about.world_size, 'rank')}, {ending}{took}"
    return f"{'a rehearsal of ' * bool(about.rehearsal)}{counted(about.world_size, 'rank')} on {device}, {ending}{took}"


def tally(verdict: Verdict) -> str:
    """`1 error, 2 notes, 1 ignored`, or that there is nothing of the first two kinds."""
    counts = Counter(finding.severity for finding in verdict.findings if not finding.minor)
    parts = [counted(counts[severity], severity.value) for severity in Severity if counts[severity]]
    if verdict.stopped:
        parts.insert(0, "recording stopped early")
    elif not counts[Severity.ERROR] and not counts[Severity.WARNING]:
        clean = "no errors or warnings" + (" in what was seen" if verdict.unseen else "")
        parts.insert(0, clean if verdict.checked else "nothing was checked")
    if verdict.ignored:
        parts.append(f"{len(verdict.ignored):,} ignored")
    return ", ".join(parts)


def notes(verdict: Verdict) -> list[Finding]:
    """The notes that are worth a line."""
    return [finding for finding in verdict.findings if finding.severity is Severity.NOTE and not finding.minor]


def where(frame: Frame) -> str:
    named = frame.function and frame.function != "<module>"
    return f"{frame.place}, in {frame.function.partition('.<locals>.<')[0]}" if named else frame.place


def scope(finding: Finding) -> str:
    """`ranks 0-1, 40 times from step 3`."""
    parts = [shorten(ranks_text(finding.ranks), 60)] if finding.ranks else []
    if finding.step >= 0:
        parts.append(f"{f'{finding.times:,} times from ' if finding.times > 1 else ''}step {finding.step}")
    if finding.repaired:
        parts.append("repaired")
    return ", ".join(parts)


def story(finding: Finding) -> list[tuple[str, str]]:
    """Labelled lines: the weights that the title leaves out, the places, and why."""
    told, names = [], finding.parameters
    if any(name not in finding.title for name in names):
        shown = ", ".join(f"`{name}`" for name in names[:_MOST_NAMES])
        more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
        owner = f" of `{finding.model}`" if finding.model else ""
        told.append(("weights" if len(names) > 1 else "weight", shown + more + owner))
    for place in finding.places:
        parts = (place.text.removesuffix("."), place.frame.place) if place.frame else (place.text,)
        told.append((place.label, ", ".join(filter(None, parts))))
    return [*told, ("why", finding.why)] if finding.why else told


def label(finding: Finding) -> str:
    """What to put beside the marked expression. Where sides follow, they say it already."""
    return "" if any(side.text in finding.label for side in finding.sides) else finding.label


def unseen(verdict: Verdict) -> list[str]:
    """The sentences, to stand under a heading that says "not seen"."""
    return [sentence.removeprefix("Not seen: ") for sentence in verdict.unseen]

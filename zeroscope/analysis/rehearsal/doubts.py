"""Whether the exception that ended a rehearsal may come of what was cut, and what to keep in order to find out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from zeroscope.trace.events import Kind, Raised
from zeroscope.trace.rehearsal import Cut, Rehearsal
from zeroscope.trace.rehearsal_notes import Kept
from zeroscope.trace.run import Run
from zeroscope.trace.verdict import Finding, Severity

_ABOUT_SIZES = ("RuntimeError", "IndexError", "KeyError", "AttributeError", "ValueError", "AssertionError")
_ABOUT_ROWS = ("IndexError", "AssertionError", "StopIteration")
_NO_ROWS = re.compile(r"num_samples=0|empty|no (samples|examples|rows)", re.IGNORECASE)
_TOO_LARGE = "TooLargeToRehearse"
_LEAST_TELLING = 16
"""A smaller number in a message says nothing of where it came from."""


class Retry(NamedTuple):
    kept: Kept
    what: str
    """What is kept this time, in words."""
    is_named: bool = False
    """The exception's message names something that was cut."""


def _ending_exception(run: Run) -> tuple[Raised, bool] | None:
    """With whether the user's own code raised it."""
    ends = [
        (event.detail, run.catalog.stack(event.stack))
        for rank in run.ranks
        for event in run.events(rank, rank.positions(Kind.FACT)[-8:])
        if isinstance(event.detail, Raised) and not event.detail.in_collective and not event.detail.is_limit
    ]
    return (ends[0][0], bool(ends[0][1]) and ends[0][1][-1].user) if ends else None


def _is_unexplained(findings: Sequence[Finding]) -> bool:
    return {finding.kind for finding in findings if finding.severity is Severity.ERROR} == {"crash"}


def retry_for(
    run: Run, findings: Sequence[Finding], rehearsal: Rehearsal, data: Sequence[Cut], kept: Kept
) -> Retry | None:
    """`data` are the cuts of data sets and loaders."""
    if (ending := _ending_exception(run)) is None or not _is_unexplained(findings):
        return None
    raised = ending[0]
    numbers = {number for number in map(int, re.findall(r"\d{1,18}", raised.message)) if number >= _LEAST_TELLING}
    named = [cut for model in rehearsal.shrunk for cut in model.widths if cut.true in numbers - kept.sizes]
    if named and raised.type_name in _ABOUT_SIZES:
        return Retry(replace(kept, sizes=kept.sizes | {cut.true for cut in named}), f"`{named[0].what}`", True)
    keep_data = Retry(replace(kept, data=True), "all the data") if data and not kept.data else None
    if keep_data and numbers & {count for cut in data for count in (cut.true, cut.used)}:
        return keep_data._replace(is_named=True)
    # A trainer drops the rows whose prompt fills them.
    if any(cut.what == "max_length" for cut in rehearsal.cuts) and _NO_ROWS.search(raised.message):
        return Retry(replace(kept, length=True), "`max_length`", True)
    if keep_data and ending[1] and raised.type_name in _ABOUT_ROWS and any(finding.step for finding in findings):
        return keep_data  # A line that names a missing layer has mostly raised before the first step.
    if not kept.depth and any(model.depths for model in rehearsal.shrunk) and raised.type_name in _ABOUT_SIZES:
        return Retry(replace(kept, depth=True), "all the layers")
    return keep_data if raised.type_name in _ABOUT_ROWS else None


def too_large(run: Run) -> str:
    """The rank's own sentence, if it stopped before a model that this machine has no room for."""
    raised = (detail for detail in run.catalog.details if isinstance(detail, Raised))
    return next((detail.message for detail in raised if detail.type_name == _TOO_LARGE), "")


def limit_for(run: Run, findings: Sequence[Finding], rehearsal: Rehearsal) -> str:
    """For an exception that no further run can clear up."""
    if (ending := _ending_exception(run)) is None or not _is_unexplained(findings) or not ending[1]:
        return too_large(run)
    raised, changed = ending[0], [cut.what for cut in rehearsal.cuts]
    if rehearsal.ended_loops and raised.type_name in ("AssertionError", "NameError", "UnboundLocalError"):
        return "The rehearsal had ended its loop early, and this line may count on the steps that were left out."
    if named := [name for name in changed if name in raised.message]:
        return f"The rehearsal had lowered `{named[0]}`, which that exception names."
    if raised.type_name == "AssertionError" and (changed or rehearsal.shrunk):
        return "That assertion may count on the true model's values, or on a setting that the rehearsal had lowered."
    return ""

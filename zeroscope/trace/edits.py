"""Changes to the user's source, as a trace carries them."""

from __future__ import annotations

from enum import StrEnum

from zeroscope.trace.catalog import Record


class Hunk(Record, frozen=True):
    """Whole lines, each with its newline, that replace those from `line` on. With no `old`, they go before it."""

    file: str
    line: int
    old: str
    new: str


class FixOutcome(StrEnum):
    PROVEN = "proven"
    RUNS_CLEAN = "runs clean"
    """The patched program has no finding, but nothing showed that it computes what the original meant to."""
    DECLINED = "declined"
    NOTHING_TO_FIX = "nothing to fix"


class Patch(Record, frozen=True):
    """What came of `zeroscope fix`."""

    outcome: FixOutcome
    titles: tuple[str, ...] = ()
    """One for each edit in it."""
    hunks: tuple[Hunk, ...] = ()
    """In order of file and line, with unchanged lines around each change."""
    shown: tuple[str, ...] = ()
    """A sentence for each thing that the runs of the patched program showed."""
    not_shown: tuple[str, ...] = ()
    """The same for what they could not show; or why there is no patch."""

"""What came of comparing a run with its unsharded twin."""

from __future__ import annotations

from enum import StrEnum

from zeroscope.trace.catalog import Record


class Outcome(StrEnum):
    EQUAL = "equal"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


class Verification(Record, frozen=True):
    outcome: Outcome
    summary: str
    """One sentence: what was equal, what differed first, or why nothing can be said."""

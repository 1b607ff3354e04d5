"""Where a rank's record stops being whole, and what may still be concluded from the rest."""

from __future__ import annotations

import numpy as np

from zeroscope.analysis.evidence import Evidence
from zeroscope.trace.events import Blind, Event, Gap, Use
from zeroscope.trace.run import Run


def first_gaps(run: Run, *kinds: Gap) -> dict[int, Event]:
    """For each rank that has one, its first gap: of any kind, or of these."""
    numbers = [
        number
        for number, detail in enumerate(run.catalog.details)
        if isinstance(detail, Blind) and detail.gap and (detail.gap in kinds or not kinds)
    ]
    if not numbers:
        return {}
    return {
        rank.rank: event
        for rank in run.ranks
        for event in run.events(rank, np.flatnonzero(np.isin(rank.rows["detail"], numbers))[:1])
    }


def is_doubtful(evidence: Evidence, faults: dict[int, Event]) -> bool:
    """Once capture has failed, a gather or a guard may have gone unrecorded. An empty operand speaks for itself."""
    if not faults or not evidence.firsts:
        return False
    for rank, event in evidence.firsts.items():
        if isinstance(event.detail, Use) and event.detail.seen == (0,):
            return False
        if event.position < faults.get(rank, event).position:
            return False
    return not faults.keys().isdisjoint(evidence.firsts)

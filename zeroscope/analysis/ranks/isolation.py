"""Whether ranks that train have anything to do with each other."""

from __future__ import annotations

import numpy as np

from zeroscope.analysis.coverage import steps_of
from zeroscope.analysis.evidence import Evidence
from zeroscope.trace.events import Blind, Collective, Kind, Phase, PhaseChange
from zeroscope.trace.run import Run

_MOST_FOR_LOGGING = 8
"""A collective of so few numbers is taken to carry a loss or a count, unless the model is no larger."""


def first_steps(run: Run) -> Evidence:
    """Where each rank that finished an optimizer step began its first."""
    evidence = Evidence()
    codes = [number for number, detail in enumerate(run.catalog.details) if detail == PhaseChange(Phase.OPTIMIZER)]
    for rank in filter(steps_of, run.ranks):
        for event in run.events(rank, np.flatnonzero(np.isin(rank.rows["detail"], codes))[:1]):
            evidence.add(event, ())
    return evidence


def may_share_training(run: Run) -> bool:
    """False only if the record shows that nothing of a model's size passed between ranks once they trained."""
    catalog = run.catalog
    if any(isinstance(detail, Blind) and not detail.child for detail in catalog.details):
        return True
    joined = any(len(group.ranks) > 1 for group in catalog.groups)
    if joined and any(weight.capabilities.manages for weight in catalog.parameters):
        return True
    largest = max((weight.numel for weight in catalog.parameters if weight.trainable), default=0)
    enough = min(largest, _MOST_FOR_LOGGING + 1)
    backward = [number for number, detail in enumerate(catalog.details) if detail == PhaseChange(Phase.BACKWARD)]
    for rank in run.ranks:
        start = int(np.isin(rank.rows["detail"], backward).argmax()) if len(rank.rows) else 0
        rows = rank.rows[start:]
        for number in np.unique(rows["detail"][rows["kind"] == Kind.COLLECTIVE]).tolist():
            one = catalog.details[number]
            between_ranks = isinstance(one, Collective) and len(catalog.groups[one.group].ranks) > 1
            if (
                between_ranks
                and isinstance(one, Collective)
                and (one.numel < 0 or one.numel >= enough or one.module >= 0)
            ):
                return True
    return not largest

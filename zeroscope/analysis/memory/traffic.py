"""The collectives of each step, by operation."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

import numpy as np

from zeroscope.trace.events import Collective, Kind, Phase, PhaseChange
from zeroscope.trace.run import Rank, Run
from zeroscope.trace.verdict import Traffic

SETUP = -1
_MOST_STRETCHES = 12


def end_of_setup(run: Run, rank: Rank) -> int:
    """The position of the rank's first forward. Set-up has step 0's number, and is no part of that step."""
    forward = [code for code, detail in enumerate(run.catalog.details) if detail == PhaseChange(Phase.FORWARD)]
    return int(np.append(np.flatnonzero(np.isin(rank.rows["detail"], forward)), len(rank.rows))[0])


def traffic(run: Run) -> tuple[Traffic, ...]:
    """Of the first rank. Neighbouring steps with the same collectives share their entries."""
    rank, details = run.ranks[0], run.catalog.details
    positions = rank.positions(Kind.COLLECTIVE)
    steps = np.where(positions < end_of_setup(run, rank), SETUP, rank.steps(positions))
    tables: dict[int, dict[str, tuple[int, int]]] = {}
    for (step, code), calls in Counter(
        zip(steps.tolist(), rank.rows["detail"][positions].tolist(), strict=True)
    ).items():
        one = details[code]
        if isinstance(one, Collective) and one.nbytes > 0:
            before = tables.setdefault(step, {}).get(one.operation, (0, 0))
            tables[step][one.operation] = (before[0] + calls, before[1] + calls * one.nbytes)
    found: list[Traffic] = []
    stretches = [list(alike) for _, alike in groupby(sorted(tables), lambda step: (step == SETUP, tables[step]))]
    for stretch in stretches[:_MOST_STRETCHES]:
        by_size = sorted(tables[stretch[0]].items(), key=lambda pair: -pair[1][1])
        found += [Traffic(stretch[0], stretch[-1], operation, *amounts) for operation, amounts in by_size]
    return tuple(found)

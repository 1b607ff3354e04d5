"""Lets ranks be compared where only some of them watched a step in full, and says which steps those were."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.analysis.ranks.matching import outline
from zeroscope.trace.events import Collective, Kind
from zeroscope.trace.light import StepRange
from zeroscope.trace.run import Run

_MOST_RANGES = 6


def is_incomplete(run: Run, steps: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Whether some rank's record lacks module calls of each of these steps."""
    found = np.zeros(len(steps), np.bool_)
    for span in (*run.about.light.steps, *run.about.light.dropped) if run.about.light else ():
        found |= (steps >= span.first) & (steps <= span.last)
    return found


def comparable(run: Run) -> Run:
    """A light collective names no weights. So they are taken off the like collective of each other rank too."""
    if run.about.light is None or not run.about.light.steps:
        return run
    details, outlines = list(run.catalog.details), dict[Hashable, int]()
    sorts, unnamed = np.zeros(len(details), np.int64), np.arange(len(details))
    for code, detail in enumerate(run.catalog.details):
        if isinstance(detail, Collective):
            sorts[code] = outlines.setdefault((detail.group, outline(detail)), len(outlines))
            if detail.parameters:
                unnamed[code] = len(details)
                details.append(structs.replace(detail, parameters=()))
    issued = [rank.positions(Kind.COLLECTIVE) for rank in run.ranks]
    codes = [rank.rows["detail"][positions] for rank, positions in zip(run.ranks, issued, strict=True)]
    keys = [sorts[own] << 32 | rank.rows["subject"][at] for rank, at, own in zip(run.ranks, issued, codes, strict=True)]
    light = np.unique(np.concatenate([key[unnamed[own] == own] for key, own in zip(keys, codes, strict=True)]))
    ranks = []
    for rank, positions, own, key in zip(run.ranks, issued, codes, keys, strict=True):
        rows, chosen = rank.rows.copy(), np.isin(key, light)
        rows["detail"][positions[chosen]] = unnamed[own[chosen]]
        ranks.append(replace(rank, rows=rows))
    return replace(run, ranks=ranks, catalog=replace(run.catalog, details=details))


def _steps_text(ranges: Sequence[StepRange]) -> str:
    spans = [f"{span.first}-{span.last}" if span.last > span.first else str(span.first) for span in ranges]
    spans[_MOST_RANGES - 2 : -2] = ["..."] if len(spans) > _MOST_RANGES else spans[_MOST_RANGES - 2 : -2]
    return f"{'steps' if len(ranges) > 1 or ranges[0].last > ranges[0].first else 'step'} {', '.join(spans)}"


def unseen(run: Run) -> Iterator[str]:
    if (light := run.about.light) is None:
        return
    if light.steps:
        yield (
            f"The inside of forward and backward in the light {_steps_text(light.steps)}. There, collectives were "
            "compared by operation and size, and not by the weights in them."
        )
    if light.dropped:
        yield (
            f"The stream has dropped {_steps_text(light.dropped)}, to stay small. Each was light or had no use of a "
            "weight that was new. Their collectives were not compared, and findings do not count them."
        )

"""A session's run as its latest cell sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zeroscope.trace.events import Access, AnyDetail, Finished, Raised, Stall, Unrepaired, Use
from zeroscope.trace.run import Run


def _is_settled(detail: AnyDetail) -> bool:
    """It was an earlier cell's to report. A write is not: its fate may be decided in a later one."""
    if isinstance(detail, Use):
        return detail.access is not Access.WRITE
    return isinstance(detail, Raised | Finished | Stall | Unrepaired)


def since(run: Run, starts: Mapping[int, int]) -> tuple[Run, dict[int, int]]:
    """Keep of earlier cells what this one's state rests on. `starts` are its first positions, before and after."""
    settled = np.array([*map(_is_settled, run.catalog.details), False])
    ranks, moved = [], {}
    for rank in run.ranks:
        start = starts.get(rank.rank, 0)
        earlier = rank.rows[:start][~settled[rank.rows["detail"][:start]]]
        ranks.append(replace(rank, rows=np.concatenate([earlier, rank.rows[start:]])))
        moved[rank.rank] = len(earlier)
    return replace(run, ranks=ranks), moved

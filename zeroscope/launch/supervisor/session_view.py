"""Cuts a session's run down to its latest cell and the state before it. Steps count from that cell's start."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.trace import events
from zeroscope.trace.events import Access, AnyDetail, Kind, Replica, Use
from zeroscope.trace.run import Rank, Run

_OF_ONE_STEP = (
    *(events.Call, events.PhaseChange, Use, events.WriteFate, events.GatherContext),
    *(events.Gradients, events.Update, events.GradientUse, events.Untrained, events.FlatStep),
)
_OF_ONE_CELL = (
    *(events.InputDtype, events.UnlikeWeights, events.RunningBuffer),
    *(events.StepSize, events.Movement, events.Rounded, events.Inputs, events.Draw, events.Epoch),
    *(events.CutGradient, events.ReadyTwice, events.HiddenAttribute, events.LoadedValues, events.UnmatchedKeys),
)


def _is_settled(detail: AnyDetail) -> bool:
    """Whether an earlier cell has reported this event. Writes are kept: a later cell may show that one was lost."""
    if isinstance(detail, Use):
        return detail.access is not Access.WRITE
    if isinstance(detail, Replica):
        return bool(detail.digest)
    if isinstance(detail, _OF_ONE_CELL):
        return True
    return isinstance(detail, events.Raised | events.Finished | events.Stall | events.Unrepaired | events.Checksum)


def _first_step(rank: Rank, start: int) -> int:
    return int(rank.steps(np.array([start - 1]))[0])


def _past(rank: Rank, step: int, of_one_step: NDArray[np.bool_], collectives: bool) -> NDArray[np.bool_]:
    """Which of the events before a step are not needed to know the state at its start."""
    phases = rank.positions(Kind.PHASE)
    rows = rank.rows[: phases[rank.rows["subject"][phases] >= step][0] if step else 0]
    past: NDArray[np.bool_] = of_one_step[rows["detail"]] | (rows["kind"] == Kind.STATE)
    if collectives:
        past |= np.isin(rows["kind"], (Kind.COLLECTIVE, Kind.WAIT, Kind.DONE))
    changes = np.flatnonzero(rows["kind"] == Kind.STATE)[::-1]
    past[changes[np.unique(rows["subject"][changes], return_index=True)[1]]] = False
    return past


def _renumber(rank: Rank, first_step: int, details: list[AnyDetail]) -> None:
    rank.rows["subject"][rank.positions(Kind.PHASE)] -= first_step
    facts = rank.positions(Kind.FACT)
    for number, step in zip(rank.rows["detail"][facts].tolist(), rank.steps(facts).tolist(), strict=True):
        # An engine that the cell has built counts its own steps from 0 already.
        if isinstance(detail := details[number], Replica | events.StepSize) and detail.step >= step + first_step:
            details[number] = structs.replace(detail, step=detail.step - first_step)


def since(run: Run, starts: Mapping[int, int]) -> tuple[Run, dict[int, int]]:
    """`starts` are the cell's first positions, before and after."""
    details = list(run.catalog.details)
    settled = np.array([*map(_is_settled, details), False])
    of_one_step = np.array([*(isinstance(detail, _OF_ONE_STEP) for detail in details), False])
    first_steps = {rank.rank: _first_step(rank, starts.get(rank.rank, 0)) for rank in run.ranks}
    ranks, moved = [], {}
    for rank in run.ranks:
        start, first_step = starts.get(rank.rank, 0), first_steps[rank.rank]
        dropped = settled[rank.rows["detail"][:start]]
        # Ranks that count steps differently would be left with collectives that do not pair.
        past = _past(rank, first_step, of_one_step, collectives=len(set(first_steps.values())) == 1)
        dropped[: len(past)] |= past
        ranks.append(replace(rank, rows=np.concatenate([rank.rows[:start][~dropped], rank.rows[start:]])))
        moved[rank.rank] = int((~dropped).sum())
        if first_step:
            _renumber(ranks[-1], first_step, details)
    # Some sentences of a report are read off the table, so it must hold nothing that was dropped.
    used = np.unique(np.concatenate([np.empty(0, np.int32), *(rank.rows["detail"] for rank in ranks)]))
    for rank in ranks:
        rank.rows["detail"] = np.searchsorted(used, rank.rows["detail"])
    catalog = replace(run.catalog, details=[details[number] for number in used.tolist()])
    return replace(run, ranks=ranks, catalog=catalog), moved

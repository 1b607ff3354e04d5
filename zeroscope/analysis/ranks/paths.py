"""Where two ranks' calls of modules first differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from zeroscope.analysis.ranks.light import is_incomplete
from zeroscope.trace.events import Event, Kind, Phase, PhaseChange
from zeroscope.trace.run import Run


def sharded_calls(run: Run, number: int, start: int, end: int) -> Any:
    """The positions of a rank's calls of the modules of sharded models."""
    rank = run.rank(number)
    sharded = {weight.model for weight in run.catalog.parameters if weight.shards > 1}
    counts = np.array([module.model in sharded for module in run.catalog.modules] or [False])
    chosen = rank.positions(Kind.ENTER)
    chosen = chosen[(chosen >= start) & (chosen <= end) & ~is_incomplete(run, rank.steps(chosen))]
    return chosen[counts[rank.rows["subject"][chosen]]]


def _first_difference(run: Run, spans: dict[int, tuple[int, int]]) -> list[Event]:
    calls = {rank: sharded_calls(run, rank, *span) for rank, span in spans.items()}
    length = min(map(len, calls.values()))
    first, other = (run.rank(rank).rows[chosen[:length]] for rank, chosen in calls.items())
    backward = np.array([getattr(detail, "backward", False) for detail in run.catalog.details])
    differs = (first["subject"] != other["subject"]) | (backward[first["detail"]] != backward[other["detail"]])
    index = int(next(iter(np.flatnonzero(differs)), length))
    if any(index < len(chosen) for chosen in calls.values()):
        # An extra pass calls the same modules as the next ordinary pass, but from another line.
        while (
            index
            and first["stack"][index - 1] != other["stack"][index - 1]
            and not backward[first["detail"][index - 1]]
        ):
            index -= 1
    return [run.event(rank, int(chosen[index])) for rank, chosen in calls.items() if index < len(chosen)]


def first_different_call(run: Run, first: int, first_end: int, other: int, other_end: int) -> list[Event]:
    """The first module calls, before these positions, on which two ranks differ. One, if the other rank has none."""
    return _first_difference(run, {first: (0, first_end), other: (0, other_end)})


def _start_of_step(run: Run, event: Event) -> int:
    rank = run.rank(event.rank)
    phases = rank.positions(Kind.PHASE)
    return int(phases[rank.rows["subject"][phases] < event.step].max(initial=0))


def diverging_calls(run: Run, first: Event, other: Event) -> list[Event]:
    """Those that lead to two events. A difference in their own step outweighs one that the ranks got over before."""
    if first.step == other.step:
        spans = {event.rank: (_start_of_step(run, event), event.position) for event in (first, other)}
        if len(calls := _first_difference(run, spans)) == 2:
            return calls
    return first_different_call(run, first.rank, first.position, other.rank, other.position)


def was_made_by(run: Run, rank: int, call: Event) -> bool:
    """That rank has at some time called a module from the same stack."""
    rows = run.rank(rank).rows
    return bool(((rows["kind"] == Kind.ENTER) & (rows["stack"] == call.stack)).any())


def backwards_before(run: Run, event: Event) -> tuple[tuple[int, int], bool]:
    """The step of the last backward that the event's rank had started and its count there; and whether it runs."""
    rank = run.rank(event.rank)
    phases = rank.positions(Kind.PHASE)
    backward = np.array([detail == PhaseChange(Phase.BACKWARD) for detail in run.catalog.details])
    rows = rank.rows[phases[phases <= event.position]]
    began = backward[rows["detail"]]
    steps = rows["subject"][began]
    last = int(steps.max(initial=0))
    return (last, int((steps == last).sum())), bool(began[-1:].any())

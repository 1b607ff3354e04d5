"""Leaves the steady middle steps and iterations out of a long run, after all of it was analysed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Final, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.analysis.analyze import Advisor, analyze
from zeroscope.analysis.sorts import sorts_of
from zeroscope.trace import limits
from zeroscope.trace.events import (
    AnyDetail,
    Checksum,
    Draw,
    Footprint,
    Inputs,
    Kind,
    Memory,
    OrderDropped,
    Phase,
    PhaseChange,
    Replica,
    Skipped,
    Stall,
    StepSize,
    Use,
)
from zeroscope.trace.run import ROW, Rank, Rows, Run
from zeroscope.trace.verdict import Finding, Moment, Verdict

LONG: Final = 500_000
"""Events, over all ranks. A run with fewer is kept whole."""
_DETAIL_WEIGHT: Final = 5
"""A detail counts as this many events, since a run that measures something in every step has many."""
_LONG_STEP: Final = 10
"""A step that has over this part of `LONG` events is shortened too."""
EDGE: Final = 5
"""Steps kept at the start and at the end."""
AROUND: Final = 2
"""Steps kept on each side of a finding, or of anything that had not happened before."""
_MEASURES: Final = (Checksum, Memory, Replica, Stall, Footprint, OrderDropped, Inputs, Draw, StepSize)
_Positions = NDArray[np.intp]


class _Gap(NamedTuple):
    start: int
    stop: int
    first_step: int
    last_step: int
    iterations: int = 0


def _moments(finding: Finding) -> Iterator[Moment]:
    yield from finding.moments
    yield from (place.moment for place in finding.places if place.moment)
    yield from (side.moment for side in finding.sides if side.moment)


def _signature(detail: AnyDetail) -> Hashable:
    """What makes a use or a fact worth keeping once. Shapes of batches and measured values differ in every step."""
    if isinstance(detail, Use):
        return structs.replace(detail, operands=())
    return type(detail) if isinstance(detail, _MEASURES) else detail


def _firsts(rank: Rank, signatures: NDArray[np.int64]) -> _Positions:
    """The first of each sort of use and fact."""
    positions = rank.positions(Kind.USE, Kind.FACT)
    rows = rank.rows[positions]
    details = signatures[rows["detail"]]
    firsts, _ = sorts_of(details, rows["subject"], np.where(details == 0, -1, rows["stack"]))
    return positions[firsts]


def _notable(run: Run, verdict: Verdict) -> list[_Positions]:
    """For each rank, the events that must stay."""
    numbers: dict[Hashable, int] = {Stall: 0}  # A slow rank is found at another line each time.
    signatures = np.array(
        [numbers.setdefault(_signature(detail), len(numbers)) for detail in run.catalog.details], np.int64
    )
    marked: dict[int, list[int]] = {rank.rank: [] for rank in run.ranks}
    for finding in (*verdict.findings, *verdict.ignored):
        for moment in _moments(finding):
            marked[moment.rank].append(moment.position)
    for moment in run.about.moments:
        marked[moment.rank].append(moment.position)
    return [np.concatenate([_firsts(rank, signatures), np.array(marked[rank.rank], np.intp)]) for rank in run.ranks]


def _kept(notable: list[NDArray[np.integer]], lasts: list[int]) -> NDArray[np.int64]:
    """The numbers of the steps or iterations to keep, given each rank's notable ones and its last."""
    around = [np.add.outer(np.unique(own), np.arange(-AROUND, AROUND + 1)).ravel() for own in notable]
    return np.unique(np.concatenate([np.arange(EDGE), *around, *(last - np.arange(EDGE + 1) for last in lasts)]))


def _stretches(dropped: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """The last is always kept, so every stretch that opens also closes."""
    edges = np.flatnonzero(np.diff(dropped, prepend=False)).tolist()
    return zip(edges[::2], edges[1::2], strict=True)


def _step_gaps(rank: Rank, kept: NDArray[np.int64]) -> list[_Gap]:
    phases = rank.positions(Kind.PHASE)
    steps = rank.rows["subject"][phases]
    return [
        _Gap(int(phases[first]), int(phases[after]), int(steps[first]), int(steps[after - 1]))
        for first, after in _stretches(~np.isin(steps, kept))
    ]


def _iterations(run: Run, rank: Rank, step: int) -> _Positions:
    """Where each iteration of a loop inside one step starts: at a call of a model, or else at a collective."""
    forward = [code for code, detail in enumerate(run.catalog.details) if detail == PhaseChange(Phase.FORWARD)]
    calls, collectives = np.flatnonzero(np.isin(rank.rows["detail"], forward)), rank.positions(Kind.COLLECTIVE)
    starts: _Positions = calls[rank.steps(calls) == step]
    return starts if len(starts) else collectives[rank.steps(collectives) == step]


def _gaps(run: Run, verdict: Verdict, long: int) -> dict[int, list[_Gap]]:
    """Each rank's steady steps, and the steady iterations of the long steps that stay, as of an evaluation."""
    pairs = [(rank, own) for rank, own in zip(run.ranks, _notable(run, verdict), strict=True) if len(rank.rows)]
    lasts = [int(rank.steps(np.array([len(rank.rows) - 1]))[0]) for rank, _ in pairs]
    kept = _kept([rank.steps(own) for rank, own in pairs], lasts)
    gaps = {rank.rank: _step_gaps(rank, kept) for rank in run.ranks}
    sizes = np.zeros(len(kept), np.int64)
    for rank, _ in pairs:
        phases = rank.positions(Kind.PHASE)
        steps, lengths = np.append(0, rank.rows["subject"][phases]), np.diff(phases, prepend=0, append=len(rank.rows))
        stays = np.isin(steps, kept)
        np.add.at(sizes, np.searchsorted(kept, steps[stays]), lengths[stays])
    for step in kept[sizes > long // _LONG_STEP].tolist():
        loops = [(rank, own[rank.steps(own) == step], _iterations(run, rank, step)) for rank, own in pairs]
        notable = [np.searchsorted(starts, own, side="right") - 1 for _, own, starts in loops]
        staying = _kept(list(notable), [len(starts) - 1 for _, _, starts in loops])
        for rank, _, starts in loops:
            gaps[rank.rank] += [
                _Gap(int(starts[first]), int(starts[after]), step, step, after - first)
                for first, after in _stretches(~np.isin(np.arange(len(starts)), staying))
            ]
    return {rank: sorted(own) for rank, own in gaps.items()}


def _latest_states(rows: Rows) -> dict[int, tuple[int, int]]:
    """Each weight's last change among these rows: its detail and its stack."""
    changes = np.flatnonzero(rows["kind"] == Kind.STATE)[::-1]
    weights, last = np.unique(rows["subject"][changes], return_index=True)
    return dict(zip(weights.tolist(), rows[changes[last]][["detail", "stack"]].tolist(), strict=True))


def _bridge(rank: Rank, gaps: list[_Gap], details: list[AnyDetail]) -> tuple[Rows, list[tuple[int, int]]]:
    """The rows with each gap bridged, and for each gap its end and how far the later rows moved up."""
    pieces, moves, states, done, length = [], [], {}, 0, 0
    is_step_size = np.array([isinstance(detail, StepSize) for detail in details])
    for gap in gaps:
        before, inside = rank.rows[done : gap.start], rank.rows[gap.start : gap.stop]
        states.update(_latest_states(before))
        changed = {weight: last for weight, last in _latest_states(inside).items() if states.get(weight) != last}
        states.update(changed)
        details.append(Skipped(gap.first_step, gap.last_step, len(inside), gap.iterations))
        bridge = [(inside["time"][0], -1, len(details) - 1, -1, Kind.FACT)]
        bridge += inside[is_step_size[inside["detail"]]].tolist()  # Each names its step, for the chart.
        bridge += [(inside["time"][-1], weight, *last, Kind.STATE) for weight, last in changed.items()]
        pieces += [before, np.array(bridge, ROW)]
        done, length = gap.stop, length + len(before) + len(bridge)
        moves.append((done, done - length))
    return np.concatenate([*pieces, rank.rows[done:]]), moves


def _move(moves: dict[int, list[tuple[int, int]]], moment: Moment) -> Moment:
    shifts = [shift for end, shift in moves[moment.rank] if end <= moment.position]
    return Moment(moment.rank, moment.position - shifts[-1]) if shifts else moment


def _moved(finding: Finding, moves: dict[int, list[tuple[int, int]]]) -> Finding:
    move = partial(_move, moves)
    return structs.replace(
        finding,
        moments=tuple(map(move, finding.moments)),
        places=tuple(
            structs.replace(place, moment=move(place.moment)) if place.moment else place for place in finding.places
        ),
        sides=tuple(structs.replace(side, moment=move(side.moment)) if side.moment else side for side in finding.sides),
    )


def _identity(finding: Finding) -> Hashable:
    site = (finding.site.line, finding.site.function) if finding.site else None
    return finding.kind, finding.severity, finding.model, finding.parameters, finding.ranks, site


def compact(run: Run, verdict: Verdict, long: int = LONG) -> tuple[Run, Verdict]:
    """The run without its steady steps, which are the same on every rank, and the verdict in its terms."""
    total = sum(len(rank.rows) for rank in run.ranks)
    if total + _DETAIL_WEIGHT * len(run.catalog.details) <= long:
        return run, verdict
    gaps, details = _gaps(run, verdict, long), list(run.catalog.details)
    ranks, moves = [], {}
    for rank in run.ranks:
        rows, moves[rank.rank] = _bridge(rank, gaps[rank.rank], details)
        ranks.append(replace(rank, rows=rows))
    if not any(moves.values()):
        return run, verdict
    used = np.unique(np.concatenate([rank.rows["detail"] for rank in ranks]))
    for rank in ranks:
        rank.rows["detail"] = np.searchsorted(used, rank.rows["detail"])
    short = replace(
        run, ranks=ranks, catalog=replace(run.catalog, details=[details[number] for number in used.tolist()])
    )
    short.about = run.about.moved(partial(_move, moves))
    again = analyze(short)
    if set(map(_identity, again.findings)) != set(map(_identity, verdict.findings)) and total <= limits.EVENTS:
        return run, verdict  # Some rule needs what was dropped. A large file is better than a wrong one.
    findings, ignored = (
        tuple(_moved(finding, moves) for finding in group) for group in (verdict.findings, verdict.ignored)
    )
    return short, structs.replace(verdict, findings=findings, ignored=ignored, unseen=again.unseen)


def analyze_stored(run: Run, stored: Verdict, advisor: Advisor | None = None) -> Verdict:
    """Analyse a saved run anew. Where steps were dropped, counts are from the verdict on the whole run."""
    fresh = analyze(run, advisor)
    if not any(isinstance(detail, Skipped) for detail in run.catalog.details):
        return fresh
    of_whole_run = {_identity(finding): finding for finding in (*stored.findings, *stored.ignored)}

    def recounted(finding: Finding) -> Finding:
        whole = of_whole_run.get(_identity(finding), finding)
        times = max(finding.times, whole.times) if whole.times else 0
        return structs.replace(finding, count=max(finding.count, whole.count), times=times)

    findings, ignored = (tuple(map(recounted, group)) for group in (fresh.findings, fresh.ignored))
    return structs.replace(fresh, findings=findings, ignored=ignored, watched=stored.watched)

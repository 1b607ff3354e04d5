"""Leaves the steady middle steps out of a long run, after all of it was analysed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.analysis.analyze import analyze
from zeroscope.trace import limits
from zeroscope.trace.events import AnyDetail, Checksum, Kind, Memory, Replica, Skipped, Stall, Use
from zeroscope.trace.run import ROW, Rank, Rows, Run
from zeroscope.trace.verdict import Finding, Moment, Verdict

LONG: Final = 500_000
"""Events, over all ranks. A run with fewer is kept whole."""
_DETAIL_WEIGHT: Final = 5
"""A detail counts as this many events, since a run that measures something in every step has many."""
EDGE: Final = 5
"""Steps kept at the start and at the end."""
AROUND: Final = 2
"""Steps kept on each side of a finding, or of anything that had not happened before."""
_Positions = NDArray[np.intp]


class _Gap(NamedTuple):
    start: int
    stop: int
    first_step: int
    last_step: int


def _moments(finding: Finding) -> Iterator[Moment]:
    yield from finding.moments
    yield from (place.moment for place in finding.places if place.moment)
    yield from (side.moment for side in finding.sides if side.moment)


def _signature(detail: AnyDetail) -> Hashable:
    """What makes a use or a fact worth keeping once. Shapes of batches and measured values differ in every step."""
    if isinstance(detail, Use):
        return structs.replace(detail, operands=())
    return type(detail) if isinstance(detail, Checksum | Memory | Replica | Stall) else detail


def _firsts(rank: Rank, signatures: NDArray[np.int64]) -> _Positions:
    """The first of each sort of use and fact."""
    positions = rank.positions(Kind.USE, Kind.FACT)
    rows = rank.rows[positions]
    _, sort = np.unique(signatures[rows["detail"]] << 32 | rows["subject"] + 1, return_inverse=True)
    stacks = np.where(signatures[rows["detail"]] == 0, 0, rows["stack"] + 1)
    return positions[np.unique(sort.astype(np.int64) << 32 | stacks, return_index=True)[1]]


def _kept_steps(run: Run, verdict: Verdict) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {Stall: 0}  # A slow rank is found at another line each time.
    signatures = np.array(
        [numbers.setdefault(_signature(detail), len(numbers)) for detail in run.catalog.details], np.int64
    )
    marked: dict[int, list[int]] = {rank.rank: [] for rank in run.ranks}
    for finding in (*verdict.findings, *verdict.ignored):
        for moment in _moments(finding):
            marked[moment.rank].append(moment.position)
    kept = [np.arange(EDGE)]
    for rank in (rank for rank in run.ranks if len(rank.rows)):
        notable = rank.steps(np.concatenate([_firsts(rank, signatures), np.array(marked[rank.rank], np.intp)]))
        kept.append(np.add.outer(np.unique(notable), np.arange(-AROUND, AROUND + 1)).ravel())
        kept.append(rank.steps(np.array([len(rank.rows) - 1])) - np.arange(EDGE + 1))
    return np.unique(np.concatenate(kept))


def _gaps(rank: Rank, kept: NDArray[np.int64]) -> list[_Gap]:
    phases = rank.positions(Kind.PHASE)
    steps = rank.rows["subject"][phases]
    edges = np.flatnonzero(np.diff(~np.isin(steps, kept), prepend=False)).tolist()
    # The last step is always kept, so every gap that opens also closes.
    return [
        _Gap(int(phases[first]), int(phases[after]), int(steps[first]), int(steps[after - 1]))
        for first, after in zip(edges[::2], edges[1::2], strict=True)
    ]


def _latest_states(rows: Rows) -> dict[int, tuple[int, int]]:
    """Each weight's last change among these rows: its detail and its stack."""
    changes = np.flatnonzero(rows["kind"] == Kind.STATE)[::-1]
    weights, last = np.unique(rows["subject"][changes], return_index=True)
    return dict(zip(weights.tolist(), rows[changes[last]][["detail", "stack"]].tolist(), strict=True))


def _bridge(rank: Rank, gaps: list[_Gap], details: list[AnyDetail]) -> tuple[Rows, list[tuple[int, int]]]:
    """The rows with each gap bridged, and for each gap its end and how far the later rows moved up."""
    pieces, moves, states, done, length = [], [], {}, 0, 0
    for gap in gaps:
        before, inside = rank.rows[done : gap.start], rank.rows[gap.start : gap.stop]
        states.update(_latest_states(before))
        changed = {weight: last for weight, last in _latest_states(inside).items() if states.get(weight) != last}
        states.update(changed)
        details.append(Skipped(gap.first_step, gap.last_step, len(inside)))
        bridge = [(inside["time"][0], -1, len(details) - 1, -1, Kind.FACT)]
        bridge += [(inside["time"][-1], weight, *last, Kind.STATE) for weight, last in changed.items()]
        pieces += [before, np.array(bridge, ROW)]
        done, length = gap.stop, length + len(before) + len(bridge)
        moves.append((done, done - length))
    return np.concatenate([*pieces, rank.rows[done:]]), moves


def _moved(finding: Finding, moves: dict[int, list[tuple[int, int]]]) -> Finding:
    def move(moment: Moment) -> Moment:
        shifts = [shift for end, shift in moves[moment.rank] if end <= moment.position]
        return Moment(moment.rank, moment.position - shifts[-1]) if shifts else moment

    return structs.replace(
        finding,
        moments=tuple(map(move, finding.moments)),
        places=tuple(structs.replace(one, moment=move(one.moment)) if one.moment else one for one in finding.places),
        sides=tuple(structs.replace(one, moment=move(one.moment)) if one.moment else one for one in finding.sides),
    )


def _identity(finding: Finding) -> Hashable:
    site = (finding.site.line, finding.site.function) if finding.site else None
    return finding.kind, finding.severity, finding.model, finding.parameters, finding.ranks, site


def compact(run: Run, verdict: Verdict, long: int = LONG) -> tuple[Run, Verdict]:
    """The run without its steady steps, which are the same on every rank, and the verdict in its terms."""
    total = sum(len(rank.rows) for rank in run.ranks)
    if total + _DETAIL_WEIGHT * len(run.catalog.details) <= long:
        return run, verdict
    kept, details = _kept_steps(run, verdict), list(run.catalog.details)
    ranks, moves = [], {}
    for rank in run.ranks:
        rows, moves[rank.rank] = _bridge(rank, _gaps(rank, kept), details)
        ranks.append(replace(rank, rows=rows))
    if not any(moves.values()):
        return run, verdict
    used = np.unique(np.concatenate([rank.rows["detail"] for rank in ranks]))
    for rank in ranks:
        rank.rows["detail"] = np.searchsorted(used, rank.rows["detail"])
    short = replace(run, ranks=ranks, catalog=replace(run.catalog, details=[details[one] for one in used.tolist()]))
    again = analyze(short)
    if set(map(_identity, again.findings)) != set(map(_identity, verdict.findings)) and total <= limits.EVENTS:
        return run, verdict  # Some rule needs what was dropped. A large file is better than a wrong one.
    findings, ignored = (tuple(_moved(one, moves) for one in group) for group in (verdict.findings, verdict.ignored))
    return short, structs.replace(verdict, findings=findings, ignored=ignored, unseen=again.unseen)


def analyze_stored(run: Run, stored: Verdict) -> Verdict:
    """Analyse a saved run anew. Where steps were dropped, counts are from the verdict on the whole run."""
    fresh = analyze(run)
    if not any(isinstance(detail, Skipped) for detail in run.catalog.details):
        return fresh
    counts = {_identity(finding): finding.count for finding in (*stored.findings, *stored.ignored)}
    findings, ignored = (
        tuple(structs.replace(one, count=max(one.count, counts.get(_identity(one), 0))) for one in group)
        for group in (fresh.findings, fresh.ignored)
    )
    return structs.replace(fresh, findings=findings, ignored=ignored, watched=stored.watched)

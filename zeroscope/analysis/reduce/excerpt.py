"""Cuts a run down to the part around its findings, for a notebook that must stay small. It is shown, never analysed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Final

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from zeroscope.trace.catalog import Frame, Stack
from zeroscope.trace.events import AnyDetail, Kind, Skipped, Use
from zeroscope.trace.run import ROW, Catalog, Rank, Rows, Run
from zeroscope.trace.verdict import Finding, Moment, Verdict

EXCERPT: Final = "This trace holds only a part of its run. Its findings are those of the whole run."
_MOST_WINDOWS: Final = 24
_LONGEST_LINE: Final = 500


def _moments(finding: Finding) -> Iterator[Moment]:
    yield from finding.moments
    yield from (side.moment for side in finding.sides if side.moment)
    yield from (place.moment for place in finding.places if place.moment)


def _windows(longest: int, moments: list[Moment], events: int) -> NDArray[np.bool_]:
    """Which positions to keep. They are the same for every rank, so that ranks that were alike stay alike."""
    centres = [0, longest - 1]
    for moment in moments:
        if len(centres) < _MOST_WINDOWS and all(abs(moment.position - centre) > events // 64 for centre in centres):
            centres.append(moment.position)
    kept, reach = np.zeros(longest, bool), max(events // (2 * len(centres) - 2), 1)
    for centre in centres:
        kept[max(centre - reach, 0) : centre + reach] = True
    return kept


def _bridge(rank: Rank, start: int, stop: int, details: list[AnyDetail]) -> Rows:
    """What stands for a gap: a `Skipped`, then the last change of each weight in it and its last phase."""
    inside = rank.rows[start:stop]
    changes = np.flatnonzero(inside["kind"] == Kind.STATE)[::-1]
    latest = changes[np.unique(inside["subject"][changes], return_index=True)[1]]
    restored = inside[np.concatenate([latest, np.flatnonzero(inside["kind"] == Kind.PHASE)[-1:]])]
    restored["time"] = inside["time"][-1]
    first_step, last_step = rank.steps(np.array([start, stop - 1])).tolist()
    details.append(Skipped(first_step, last_step, stop - start))
    return np.concatenate([np.array([(inside["time"][0], -1, len(details) - 1, -1, Kind.FACT)], ROW), restored])


def _cut(rank: Rank, kept: NDArray[np.bool_], details: list[AnyDetail]) -> tuple[Rank, NDArray[np.intp]]:
    """The rank with its gaps bridged, and each event's new position, or -1."""
    own = kept[: len(rank.rows)]
    edges = [0, *(np.flatnonzero(np.diff(own)) + 1).tolist(), len(own)] if len(own) else []
    pieces, moved, length = [rank.rows[:0]], np.full(len(own), -1), 0
    for start, stop in pairwise(edges):
        if own[start]:
            moved[start:stop] = np.arange(length, length + stop - start)
        pieces.append(rank.rows[start:stop] if own[start] else _bridge(rank, start, stop, details))
        length += len(pieces[-1])
    return replace(rank, rows=np.concatenate(pieces)), moved


def _move(moves: dict[int, NDArray[np.intp]], moment: Moment | None) -> Moment | None:
    position = int(moves[moment.rank][moment.position]) if moment and moment.rank in moves else -1
    return Moment(moment.rank, position) if moment and position >= 0 else None


def _follow(finding: Finding, moves: dict[int, NDArray[np.intp]]) -> Finding:
    move = partial(_move, moves)
    return structs.replace(
        finding,
        moments=tuple(filter(None, map(move, finding.moments))),
        places=tuple(structs.replace(place, moment=move(place.moment)) for place in finding.places),
        sides=tuple(structs.replace(side, moment=move(side.moment)) for side in finding.sides),
    )


def _prune(catalog: Catalog, details: list[AnyDetail], ranks: list[Rank]) -> Catalog:
    """Drops unused details and renumbers the rows. Unused stacks and frames are blanked, which packs to nothing."""
    rows = np.concatenate([np.empty(0, ROW), *(rank.rows for rank in ranks)])
    used = np.unique(rows["detail"])
    for rank in ranks:
        rank.rows["detail"] = np.searchsorted(used, rank.rows["detail"])
    details = [details[number] for number in used.tolist()]
    wanted = set(np.unique(rows["stack"]).tolist())
    for use in (detail for detail in details if isinstance(detail, Use)):
        wanted.update((use.gathered_stack, use.released_stack, use.origin_stack))
    for number in reversed(range(len(catalog.stacks))):
        if number in wanted:
            wanted.add(catalog.stacks[number].parent)
    stacks = [stack if number in wanted else Stack(()) for number, stack in enumerate(catalog.stacks)]
    seen = {frame for stack in stacks for frame in stack.frames}
    frames = [frame if number in seen else Frame("", 0) for number, frame in enumerate(catalog.frames)]
    return replace(catalog, details=details, stacks=stacks, frames=frames)


def _sources(catalog: Catalog, findings: tuple[Finding, ...], room: int) -> dict[str, str]:
    """Those that the findings point into come first."""
    sites = {finding.site.file for finding in findings if finding.site}
    kept = {}
    for name in sorted(catalog.sources, key=lambda name: name not in sites):
        if len(catalog.sources[name]) <= room:
            kept[name] = catalog.sources[name]
            room -= len(kept[name])
    return kept


def excerpt(run: Run, verdict: Verdict, events: int) -> tuple[Run, Verdict]:
    """About `events` events, from the start, the end and around the findings, with the rest scaled to match."""
    findings, ignored = verdict.findings[: max(events // 200, 5)], verdict.ignored[: max(events // 2000, 5)]
    moments = [moment for finding in findings for moment in _moments(finding)] + run.about.moments
    sides = [side.ranks[0] for finding in findings for side in finding.sides if side.ranks]
    numbers = [*sides, *(moment.rank for moment in moments), *(rank.rank for rank in run.ranks)]
    chosen = list(dict.fromkeys(numbers))[: max(events // 4000, 2)]
    whole = [rank for rank in run.ranks if rank.rank in chosen]
    longest = max((len(rank.rows) for rank in whole), default=0)
    share = events // max(len(whole), 1)
    kept = np.ones(longest, bool) if longest <= share else _windows(longest, moments, share)
    details, ranks, moves = list(run.catalog.details), [], {}
    for rank in whole:
        short, moves[rank.rank] = _cut(rank, kept, details)
        ranks.append(short)
    catalog = replace(_prune(run.catalog, details, ranks), sources=_sources(run.catalog, findings, events * 20))
    output = tuple(structs.replace(line, text=line.text[:_LONGEST_LINE]) for line in run.output[-(events // 100) - 1 :])
    findings, ignored = (tuple(_follow(finding, moves) for finding in group) for group in (findings, ignored))
    about = structs.replace(run.about.moved(partial(_move, moves)), remarks=(*run.about.remarks, EXCERPT))
    return Run(about, catalog, ranks, output), structs.replace(verdict, findings=findings, ignored=ignored)

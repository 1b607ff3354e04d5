"""Data-parallel ranks that add the same random noise to their different samples."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from zeroscope.analysis.context import Context
from zeroscope.analysis.data import advice
from zeroscope.analysis.data.facts import DataFacts, Fact, Fault, alike
from zeroscope.analysis.data.peers import Ranks
from zeroscope.analysis.explain.causes import because
from zeroscope.formatting import ranks_text, shape_text
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Draw, Kind, Phase, PhaseChange
from zeroscope.trace.verdict import Place

_NORMAL = ("randn", "randn_like", "normal")
"""Any other draw with a value for each element is taken for a mask, like dropout's."""
_LOOKAHEAD = 20_000


def _is_before_a_module(context: Context, draw: Fact[Draw]) -> bool:
    """Otherwise only the loss takes it, as a toy's made-up target."""
    if context.run is None:
        return False
    rank, start = context.run.rank(draw.event.rank), draw.event.position
    later = start + np.flatnonzero(np.isin(rank.rows["kind"][start : start + _LOOKAHEAD], (Kind.ENTER, Kind.PHASE)))
    for event in context.run.events(rank, later):
        if event.kind is Kind.ENTER or event.detail == PhaseChange(Phase.BACKWARD):
            return event.kind is Kind.ENTER
    return False


def _feeds_the_model(context: Context, facts: DataFacts, draw: Fact[Draw], ranks: list[int]) -> bool:
    """It has a row for each sample, and meets data that differ between the ranks."""
    rank, turn, detail = ranks[0], draw.detail.turn, draw.detail
    calls, is_normal = facts.inputs[rank][turn], detail.operator in _NORMAL
    theirs = {digest for call in facts.digests(ranks[1], turn) for digest in call}
    own = [(call.detail, digest) for call in calls for digest in call.detail.digests if digest not in theirs]
    if not own or detail.shape[:1] not in [call.detail.shape[:1] for call in calls]:
        return False
    if detail.inside:
        return is_normal and _is_before_a_module(context, draw)
    if not is_normal and math.prod(detail.shape) != detail.shape[0]:
        return False
    is_first = detail.digest in theirs and any(call.detail.digests[:1] == (detail.digest,) for call in calls)
    if is_normal and is_first and len(calls) > 1:
        return True  # A generator takes it as it is, and another model takes the samples.
    loaded = {digest for epoch in facts.epochs_of(rank) for batch in epoch.detail.batches for digest in batch}
    drawn = {other.detail.digest for other in facts.drawn(rank, turn)}
    is_input = detail.digest in theirs and any(detail.digest in call.detail.digests for call in calls)
    if is_input and (detail.like or loaded) and is_normal:
        return True
    # A toy's input is made up or cut from a larger tensor, and a draw beside it is its target.
    earlier = {
        digest
        for other in facts.inputs[rank]
        if other != turn
        for call in facts.digests(rank, other)
        for digest in call
    }
    is_mixed = any(digest not in loaded | drawn | earlier and not call.view for call, digest in own)
    has_noise = any(other.detail.like for other in facts.drawn(rank, turn))
    return is_mixed and (has_noise or bool(loaded)) and (is_normal or is_input) and _is_before_a_module(context, draw)


def same_noise(context: Context, facts: DataFacts, ranks: Ranks, has_teams: bool) -> Iterator[Fault]:
    """One finding for all the lines that draw, since one seed is behind them."""
    for window in facts.windows(ranks):
        by_line: dict[tuple[str, int], dict[int, dict[int, Fact[Draw]]]] = {}
        for rank in ranks:
            for draw in (draw for turn in window for draw in facts.drawn(rank, turn)):
                by_line.setdefault(context.line(draw.event.stack), {}).setdefault(rank, {}).setdefault(
                    draw.detail.turn, draw
                )
        found = []
        for draws in by_line.values():
            digests = {
                rank: tuple((turn, draw.detail.digest) for turn, draw in own.items()) for rank, own in draws.items()
            }
            for same in alike(draws, digests.__getitem__)[:1]:
                if sum(_feeds_the_model(context, facts, draw, same) for draw in draws[same[0]].values()) > 1:
                    found.append([next(iter(draws[rank].values())) for rank in same])
        if found:
            first, *others = sorted(found, key=lambda draws: draws[0].detail.operator not in _NORMAL)
            yield Fault(
                [draw.event for draw in first],
                f"{ranks_text(draw.event.rank for draw in first)} draw the same noise in each step",
                first[0].event.stack,
                f"gave the same {shape_text(first[0].detail.shape)} values on each of them",
                because(FindingCause.SAME_RANDOM_STATE),
                advice.seed_by_rank(context, has_teams),
                tuple(Place("also the same", "", context.site(draws[0].event.stack)) for draws in others[:3]),
            )
            return

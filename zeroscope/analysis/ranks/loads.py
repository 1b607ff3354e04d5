"""Finds the loads that left the ranks with different weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zeroscope.analysis.ranks.matching import POINT_TO_POINT
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Collective, Engine, Event, Kind, LoadedValues, Phase, PhaseChange
from zeroscope.trace.run import Run

_WRAPPERS = ("torch.nn.parallel", "torch.distributed.fsdp", "deepspeed.runtime.engine")
"""What these send is of the model that they wrap."""


class UnevenLoad(NamedTuple):
    load: Event
    weights: tuple[int, ...]
    others: tuple[int, ...]
    """The ranks that have other values."""
    others_loaded: bool
    use: Event | None
    """The call of the model that these ranks made too, and whose results the ranks then joined."""


def _fact(event: Event) -> LoadedValues:
    assert isinstance(event.detail, LoadedValues)
    return event.detail


def _model(run: Run, load: Event) -> int:
    return run.catalog.parameters[_fact(load).parameters[0]].model


def _digests(loads: Sequence[Event]) -> dict[int, str]:
    return {
        weight: digest
        for load in loads
        for weight, digest in zip(_fact(load).parameters, _fact(load).digests, strict=False)
    }


def _next_call(run: Run, load: Event) -> Event | None:
    rank = run.rank(load.rank)
    calls = rank.positions(Kind.ENTER)
    calls = calls[calls > load.position]
    of_model = np.array([module.model == _model(run, load) for module in run.catalog.modules], np.bool_)
    return next(run.events(rank, calls[of_model[rank.rows["subject"][calls]]][:1]), None)


def is_called_again(run: Run, found: UnevenLoad) -> bool:
    """The other ranks still call the model, in the load's step or later."""
    rank = run.rank(found.others[0])
    calls = rank.positions(Kind.ENTER)
    modules = np.unique(rank.rows["subject"][calls[rank.steps(calls) >= found.load.step]]).tolist()
    return any(run.catalog.modules[module].model == _model(run, found.load) for module in modules)


def _also_made(run: Run, number: int, call: Event) -> bool:
    rank = run.rank(number)
    calls = rank.positions(Kind.ENTER)
    rows = rank.rows[calls]
    return call.step in rank.steps(calls[(rows["subject"] == call.subject) & (rows["stack"] == call.stack)])


def _collectives(run: Run, number: int, start: int, stop: int) -> Iterator[tuple[Collective, int, int]]:
    """Each sort that a rank issued between two positions, with its stack and how often."""
    rows = run.rank(number).rows[max(start, 0) : stop]
    for (code, stack), count in Counter(rows[rows["kind"] == Kind.COLLECTIVE][["detail", "stack"]].tolist()).items():
        if isinstance(detail := run.catalog.details[code], Collective):
            yield detail, stack, count


def _may_have_sent(run: Run, load: Event, weights: Sequence[int], stop: int) -> bool:
    """Since the load, the model was wrapped anew, or the program has sent as many elements as the load changed."""
    start, rank = max(load.position - _fact(load).events_ago, 0), run.rank(load.rank)
    between = (run.catalog.details[code] for code in np.unique(rank.rows["detail"][start:stop]).tolist())
    engines = [detail for detail in between if isinstance(detail, Engine) and detail.module >= 0]
    if any(run.catalog.modules[engine.module].model == _model(run, load) for engine in engines):
        return True
    sent = sum(
        max(collective.numel, collective.nbytes // 4) * count
        for collective, stack, count in _collectives(run, load.rank, start, stop)
        if not collective.purpose and not any(frame.is_in(*_WRAPPERS) for frame in run.catalog.stack(stack))
    )
    return sent >= sum(run.catalog.parameters[weight].numel for weight in weights)


def _joins_results(run: Run, call: Event) -> bool:
    """If nothing does, only the loading rank's result may matter to the program."""
    rows = run.rank(call.rank).rows[call.position :]
    trains = any(
        run.catalog.details[code] == PhaseChange(Phase.BACKWARD) for code in np.unique(rows["detail"]).tolist()
    )
    later = _collectives(run, call.rank, call.position, call.position + len(rows))
    return trains or any("reduce" in one.operation or "gather" in one.operation for one, *_ in later)


def uneven_loads(run: Run, loads: Sequence[Event], replicas: Mapping[int, Sequence[int]]) -> Iterator[UnevenLoad]:
    """`replicas` has, for each model, the groups that keep it equal."""
    by_moment: dict[tuple[int, int], dict[int, list[Event]]] = {}
    for load in loads:
        if _fact(load).parameters:
            by_moment.setdefault((_model(run, load), load.step), {}).setdefault(load.rank, []).append(load)
    # The stages of a pipeline are different models that may look alike.
    has_stages = any(getattr(detail, "operation", "") in POINT_TO_POINT for detail in run.catalog.details)
    everyone = [rank.rank for rank in run.ranks]
    for (model, _), by_rank in by_moment.items():
        groups = [run.catalog.groups[group].ranks for group in replicas.get(model, ())]
        told: set[int] = set()
        for rank, own in sorted(by_rank.items()):
            equals = {other for ranks in groups if rank in ranks for other in ranks}
            peers = [other for other in everyone if other != rank and (other in equals or not has_stages)]
            for load in own:
                if load.stack not in told and (found := _compare(run, load, by_rank, peers, equals)):
                    told.add(load.stack)
                    yield found


def _compare(
    run: Run, load: Event, by_rank: Mapping[int, list[Event]], peers: list[int], equals: set[int]
) -> UnevenLoad | None:
    ours, fact = _digests([load]), _fact(load)
    turn = [one for one in by_rank[load.rank] if one.stack == load.stack].index(load)
    unloaded, unequal = dict[int, Sequence[int]](), dict[int, Sequence[int]]()
    for peer in peers:
        alike = [one for one in by_rank.get(peer, ()) if one.stack == load.stack]
        if alike and turn >= len(alike):
            continue  # It has not got so far.
        theirs = _digests(alike[turn : turn + 1] or by_rank.get(peer, []))
        if lacking := [weight for weight in fact.changed if weight not in theirs and not alike]:
            unloaded[peer] = lacking
        elif peer in equals and (other := [one for one in ours if theirs.get(one, ours[one]) != ours[one]]):
            unequal[peer] = [weight for weight in other if _is_copied(run, weight, load.rank, peer)]
    differing = unloaded or {peer: weights for peer, weights in unequal.items() if weights}
    if not differing:
        return None
    weights, call = tuple(next(iter(differing.values()))), _next_call(run, load)
    if unloaded and _may_have_sent(run, load, weights, call.position if call else load.position):
        return None
    users = [peer for peer in differing if call is not None and _also_made(run, peer, call)]
    is_used = call is not None and bool(users) and _joins_results(run, call)
    return UnevenLoad(load, weights, tuple(users if is_used else differing), not unloaded, call if is_used else None)


def _is_copied(run: Run, weight: int, *ranks: int) -> bool:
    """These ranks keep the same part of it."""
    if run.catalog.parameters[weight].system is System.EXPERTS:
        return False
    parts = [[shard for shard in run.rank(rank).shards if shard.parameter == weight] for rank in ranks]
    return len({(shard.start, shard.stop, shard.offsets) for own in parts for shard in own}) == 1

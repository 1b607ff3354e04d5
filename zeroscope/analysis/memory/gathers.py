"""How much the first rank of any run kept gathered at once, and what it gathered again and again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zeroscope.trace.events import Call, Cause, Change, Event, Kind, State
from zeroscope.trace.run import Run

_BY_HOOKS = (Cause.FORWARD, Cause.BACKWARD, Cause.PREFETCH)
_FIRST_CHANGES = 100_000
"""Prefetch and reuse begin in the second step, and later steps repeat it."""
_SMALLEST_MODEL = 100_000
"""Elements."""
_MOST = 0.8
_FEWEST_CALLS = 4


class Gathered(NamedTuple):
    event: Event
    weights: list[int]
    times: int = 1


def _released(run: Run) -> dict[int, dict[int, int]]:
    """For each model, the bytes of each weight that is meant to be whole only while it is used."""
    sizes: dict[int, dict[int, int]] = {}
    for number, weight in enumerate(run.catalog.parameters):
        if weight.capabilities.gathers and weight.shards > 1 and not weight.persistent and not weight.replaced:
            sizes.setdefault(weight.model, {})[number] = weight.nbytes
    return sizes


def resident_models(run: Run) -> Iterator[Gathered]:
    """The moment at which hooks held the most of a model, if that was most of it and no one module needs as much."""
    weights, rank = run.catalog.parameters, run.ranks[0]
    by_hooks = [
        isinstance(detail, Change) and detail.state is not State.PARTITIONED and detail.cause in _BY_HOOKS
        for detail in run.catalog.details
    ]
    positions = rank.positions(Kind.STATE)[:_FIRST_CHANGES]
    for sizes in _released(run).values():
        by_owner: Counter[tuple[int, ...]] = Counter()
        for number, size in sizes.items():
            by_owner[weights[number].owners[:1]] += size
        whole = by_owner.total()
        if sum(weights[number].numel for number in sizes) < _SMALLEST_MODEL or 2 * max(by_owner.values()) >= whole:
            continue
        own = positions[np.isin(rank.rows["subject"][positions], list(sizes))]
        changes = rank.rows[own][["subject", "detail"]].tolist()
        held: dict[int, int] = {}
        total = highest = at = 0
        for index, (weight, detail) in enumerate(changes):
            total += sizes[weight] * by_hooks[detail] - held.get(weight, 0)
            held[weight] = sizes[weight] * by_hooks[detail]
            if total > highest:
                highest, at = total, index
        if highest >= _MOST * whole > 0:
            resident = [weight for weight, detail in dict(changes[: at + 1]).items() if by_hooks[detail]]
            yield Gathered(run.event(rank.rank, int(own[at])), resident)


def _in_generate(run: Run) -> NDArray[np.bool_]:
    """For each stack, and last for no stack."""
    frames = {number for number, frame in enumerate(run.catalog.frames) if frame.name == "generate"}
    inside = np.zeros(len(run.catalog.stacks) + 1, np.bool_)
    if not frames:
        return inside
    for number, stack in enumerate(run.catalog.stacks):
        inside[number] = inside[stack.parent] or not frames.isdisjoint(stack.frames)
    return inside


def generations(run: Run) -> Iterator[Gathered]:
    """Models that `generate` called many times, gathering most of their weights anew for most of those calls."""
    inside, rank, details = _in_generate(run), run.ranks[0], run.catalog.details
    if not inside.any():
        return
    rows, models = rank.rows, np.array([module.model for module in run.catalog.modules] + [-1])
    forward = [code for code, detail in enumerate(details) if isinstance(detail, Call) and not detail.backward]
    arrives = [
        code
        for code, detail in enumerate(details)
        if isinstance(detail, Change) and detail.state is State.GATHERED and detail.cause in _BY_HOOKS
    ]
    entries, changes = rank.positions(Kind.ENTER), rank.positions(Kind.STATE)
    generating = inside[rows["stack"][entries]] & np.isin(rows["detail"][entries], forward)
    changes = changes[np.isin(rows["detail"][changes], arrives)]
    changes = changes[np.append(False, generating)[np.searchsorted(entries, changes)]]
    entries = entries[generating]
    calls, gathers = Counter(rows["subject"][entries].tolist()), Counter(rows["subject"][changes].tolist())
    for model, sizes in _released(run).items():
        uses = {number: sum(calls[owner] for owner in run.catalog.parameters[number].owners[:1]) for number in sizes}
        again = [number for number in sizes if gathers[number] >= _FEWEST_CALLS and 2 * gathers[number] > uses[number]]
        own = entries[models[rows["subject"][entries]] == model]
        if len(own) and 2 * sum(sizes[number] for number in again) > sum(sizes.values()):
            yield Gathered(run.event(rank.rank, int(own[0])), again, min(gathers[number] for number in again))

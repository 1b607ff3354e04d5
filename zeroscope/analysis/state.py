"""Where every weight of a rank stands at one moment, and how many bytes that keeps resident."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zeroscope.trace.events import Cause, Change, Kind, Phase, PhaseChange, State
from zeroscope.trace.run import Catalog, Rank, Run


@dataclass(frozen=True)
class Snapshot:
    """A rank just after one of its events. `snapshot[name]` is a weight's state."""

    rank: int
    position: int
    """-1 before the rank's first event."""
    time: int
    step: int
    phase: Phase
    weights: dict[str, State]
    """By dotted name, tied names included; by `Model:name` where two models share a name."""
    states: dict[int, State]
    """By index in the catalog. A weight that does not exist yet is absent from both."""
    resident_bytes: int

    def __getitem__(self, name: str) -> State:
        return self.weights[name]


def weight_names(catalog: Catalog) -> list[tuple[str, ...]]:
    """Each weight's names, after its model's label where they are ambiguous. A replaced weight has none."""
    seen = Counter(name for weight in catalog.parameters if not weight.replaced for name in weight.names)
    return [
        tuple(name if seen[name] == 1 else f"{catalog.models[weight.model].label}:{name}" for name in names)
        for weight in catalog.parameters
        for names in [() if weight.replaced else weight.names]
    ]


def state_at(
    run: Run, rank: int = 0, position: int | None = None, *, time: int | None = None, step: int | None = None
) -> Snapshot:
    """The state after event `position`, at `time` (microseconds), at the end of `step`, or at the end of the run."""
    if sum(given is not None for given in (position, time, step)) > 1:
        raise ValueError("give only one of position, time and step")
    own = run.rank(rank)
    last = _position(own, position, time, step)
    details = run.catalog.details
    changes = own.positions(Kind.STATE)
    changes = changes[changes <= last]
    latest = dict(zip(own.rows["subject"][changes].tolist(), own.rows["detail"][changes].tolist(), strict=True))
    found = {weight: change for weight in sorted(latest) if isinstance(change := details[latest[weight]], Change)}
    states = {weight: change.state for weight, change in found.items()}
    names, shards = weight_names(run.catalog), _shard_bytes(run, own)
    phases = own.positions(Kind.PHASE)
    entered = next(run.events(own, phases[phases <= last][-1:]), None)
    return Snapshot(
        rank=rank,
        position=last,
        time=int(own.rows["time"][last]) if last >= 0 else 0,
        step=entered.step if entered else 0,
        phase=entered.detail.phase if entered and isinstance(entered.detail, PhaseChange) else Phase.SETUP,
        weights={name: state for weight, state in states.items() for name in names[weight]},
        states=states,
        resident_bytes=sum(_held(run.catalog, weight, change, shards[weight]) for weight, change in found.items()),
    )


def resident_bytes(run: Run, rank: Rank) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """The positions at which a rank's weights change state, and its resident parameter bytes after each."""
    positions, shards = rank.positions(Kind.STATE), _shard_bytes(run, rank)
    rows = rank.rows[positions]
    held, totals, total = [0] * len(shards), [], 0
    sizes: dict[tuple[int, int], int] = {}
    for key in zip(rows["subject"].tolist(), rows["detail"].tolist(), strict=True):
        weight = key[0]
        if key not in sizes:
            change = run.catalog.details[key[1]]
            sizes[key] = _held(run.catalog, weight, change, shards[weight]) if isinstance(change, Change) else 0
        total += sizes[key] - held[weight]
        held[weight] = sizes[key]
        totals.append(total)
    return positions, np.array(totals, np.int64)


def _position(rank: Rank, position: int | None, time: int | None, step: int | None) -> int:
    count = len(rank.rows)
    if position is not None:
        if not -count <= position < count:
            raise IndexError(f"rank {rank.rank} has {count:,} events, so it has no event {position}")
        return position % count
    if time is not None:
        return int(np.searchsorted(rank.rows["time"], time, side="right")) - 1
    if step is not None:
        inside = np.flatnonzero(rank.steps(np.arange(count)) == step)
        if not len(inside):
            raise IndexError(f"rank {rank.rank} has no event in step {step}")
        return int(inside[-1])
    return count - 1


def _shard_bytes(run: Run, rank: Rank) -> list[int]:
    """An offloaded shard is not on the compute device, so it counts for nothing."""
    shapes: dict[int, int] = {shard.parameter: math.prod(shard.shape) for shard in rank.shards}
    return [
        0 if weight.offload else shapes.get(index, weight.numel // max(weight.shards, 1)) * weight.itemsize
        for index, weight in enumerate(run.catalog.parameters)
    ]


def _held(catalog: Catalog, index: int, change: Change, shard: int) -> int:
    """A gather fills a second, whole buffer: the shard stays beside it."""
    weight = catalog.parameters[index]
    if weight.replaced:
        return 0
    if change.cause is Cause.PARALLELIZE and weight.gathered_shards > 1:
        return weight.nbytes // weight.gathered_shards
    if change.state is State.PARTITIONED:
        return shard
    if change.cause is Cause.CREATED:
        return weight.nbytes
    copied = weight.capabilities.gathers and weight.shards > 1
    return weight.nbytes // max(weight.gathered_shards, 1) + (shard if copied else 0)

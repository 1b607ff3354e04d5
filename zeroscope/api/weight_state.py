"""A weight's state on one rank of a paused run, and what holds it gathered, in words."""

from __future__ import annotations

from dataclasses import dataclass

from zeroscope.launch.debug.holding import Holding
from zeroscope.trace.catalog import Parameter
from zeroscope.trace.events import Cause, Guard, State

_BY = {
    Cause.FORWARD: "by a forward hook",
    Cause.BACKWARD: "by a backward hook",
    Cause.PREFETCH: "by a prefetch",
    Cause.EXTERNAL: "for a module that does not own it",
    Cause.STEP: "by the optimizer's step",
    Cause.CHECKPOINT: "for a checkpoint",
}
_PASSES = {Cause.FORWARD: "forward", Cause.BACKWARD: "backward"}
_CUTS = (Cause.ZERO_INIT, Cause.INITIALIZE, Cause.FULLY_SHARD, Cause.FSDP1, Cause.PARALLELIZE)


@dataclass(frozen=True)
class WeightState:
    rank: int
    state: str
    """As the viewer calls it: `partitioned`, `in flight`, `prefetching`, `gathered`, `sharded` or `whole`."""
    reason: str
    """What holds it gathered, or what brought it into its state."""

    def __repr__(self) -> str:
        return f"rank {self.rank} {self.state}" + (f": {self.reason}" if self.reason else "")


def _place(holding: Holding) -> str:
    return f" at {holding.site.place}" if holding.site else ""


def _short(weight: Parameter, module: str) -> str:
    """The weight's name has the path of its own module in it already."""
    return ".".join(module.split(".")[-2:]) if weight.name.rpartition(".")[0] == module else module


def _by(weight: Parameter, holding: Holding) -> str:
    if holding.module and holding.cause in _PASSES:
        return f"for the {_PASSES[holding.cause]} of {_short(weight, holding.module)}"
    name = "an explicit call" if holding.cause is Cause.MANUAL else holding.cause
    return _BY.get(holding.cause, f"by {name}{_place(holding)}")


def _holder(weight: Parameter, holding: Holding) -> str:
    if holding.guard is Guard.CONTEXT:
        opened_it = holding.cause in (Cause.CONTEXT, Cause.SUMMON)
        return f"held {_by(weight, holding)}" if opened_it else "held by a block that gathers it"
    if holding.holders:
        modules = " and ".join(_short(weight, module) for module in holding.holders)
        return f"held by the {'backward' if holding.backward else 'forward'} of {modules}"
    if holding.guard is not Guard.NONE:
        return f"held {_by(weight, holding)}"
    return f"{'persistent' if weight.persistent else _by(weight, holding)}; nothing holds it now"


def weight_state(rank: int, weight: Parameter, holding: Holding) -> WeightState:
    gathers = weight.capabilities.gathers
    if holding.state is State.PARTITIONED:
        verb = "cut" if holding.cause in _CUTS else "released"
        reason = "" if holding.cause in (Cause.NONE, Cause.CREATED) else f"{verb} {_by(weight, holding)}"
        return WeightState(rank, "partitioned" if gathers else "sharded", reason)
    if holding.state is State.IN_FLIGHT:
        state = "prefetching" if holding.cause is Cause.PREFETCH else "in flight"
        return WeightState(
            rank, state, _holder(weight, holding) if holding.holders else f"requested {_by(weight, holding)}"
        )
    if not gathers or holding.cause in (Cause.NONE, Cause.CREATED):
        return WeightState(rank, "whole", "")
    return WeightState(rank, "gathered", _holder(weight, holding))

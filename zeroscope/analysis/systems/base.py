"""The interface of a system, with answers that hold for any weight."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.advice import receiver, running_call
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.tracking.writes import LostWrites
from zeroscope.formatting import shape_text
from zeroscope.syntax.tree import called
from zeroscope.trace.catalog import Frame, Parameter, Shape, System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    Engine,
    EngineName,
    Event,
    GradientUse,
    Replacement,
)
from zeroscope.trace.verdict import Advice, Severity


class Wording(NamedTuple):
    title: str
    label: str
    why: Why
    advice: tuple[Advice, ...]


def placeholder_seen(context: Context, event: Event) -> str:
    weight = context.weight(event)
    return f"saw shape {shape_text(uses.use_of(event).seen)}; {weight.name} is {spread(weight)}"


def spread(weight: Parameter) -> str:
    """`[512, 64], sharded over 2 ranks`."""
    parts = f"sharded over {weight.shards} ranks" if weight.shards > 1 else "in a single shard"
    return f"{shape_text(weight.shape)}, {parts}"


def direct_forward(context: Context, event: Event, classes: set[str]) -> Frame | None:
    """The user's line that called `.forward()` on a module of these classes, whose hooks gather the weight."""
    for caller, callee in reversed(list(pairwise(context.frames(event.stack)))):
        owns = callee.function.removesuffix(".forward").rpartition(".")[2] in classes
        call = running_call(context, caller) if caller.user else None
        is_direct = called(call) == "forward" and called(receiver(call)) != "super"
        if is_direct and (owns or caller == context.site(event.stack)):
            return caller
    return None


def call_the_module(caller: Frame) -> Advice:
    return Advice("Call the module itself, so that its hooks run:", caller.text.strip().replace(".forward(", "("))


def owner_name(context: Context, weight: Parameter) -> str:
    return f"`{context.module_name(weight.owners[0])}`" if weight.owners else "its module"


class Provider:
    """What rules ask about a sharding system. This base class answers for weights that no system holds."""

    system: ClassVar[System] = System.PLAIN
    engine: ClassVar[EngineName | None] = None
    described: ClassVar[str] = "not sharded"
    """Follows a number of weights in a report."""
    less_memory: ClassVar[tuple[Advice, ...]] = ()
    gather_once: ClassVar[tuple[Advice, ...]] = ()
    """How to keep a model whole through many forward passes."""
    shard_saved: ClassVar[FindingCause] = FindingCause.DTENSOR_SHARD_SAVED
    release_advice: ClassVar[str] = "Release the weight when its use is over."

    def seen(self, context: Context, event: Event) -> str:
        """What a use found in place of the weight."""
        return placeholder_seen(context, event)

    def why_ungathered(self, context: Context, event: Event) -> Why:
        return because(FindingCause.NOT_GATHERED)

    def why_resident(self, context: Context, event: Event) -> tuple[Why, str]:
        """Why a weight that nothing guarded was whole, and when it will not be."""
        cause = uses.cause_text(uses.use_of(event).gathered_by)
        return because(
            FindingCause.NOT_YET_RELEASED, how=cause
        ), "as soon as the code that gathers it is moved or removed"

    def read_advice(self, context: Context, evidence: Evidence) -> tuple[Advice, ...]:
        return (Advice("Use the weight inside its module's `forward`."),)

    def size_wording(self, context: Context, event: Event) -> tuple[str, Why] | None:
        """What a size was read from and why it was wrong, where that is no empty placeholder."""
        return None

    def size_advice(self, context: Context, evidence: Evidence, library: str = "") -> Advice:
        """`library` is the function that read the size, where that is not the user's."""
        return Advice("Take the size before the model is sharded.")

    def write_advice(self, context: Context, evidence: Evidence) -> Advice:
        return Advice("Write before the model is sharded.")

    def lost_write(self, context: Context, lost: LostWrites) -> Wording:
        """The title follows "a write to NAME"."""
        why, advice = because(FindingCause.RELEASE_STORES_NOTHING), self.write_advice(context, lost.evidence)
        return Wording("was dropped when the weight was released", "this changes a gathered copy only", why, (advice,))

    def save_advice(self, context: Context, evidence: Evidence, stack: int, saved: bool) -> tuple[Advice, ...]:
        """For a save, or else for a copy, that `stack` made of what a rank has of a weight."""
        return (Advice("Take the whole weights on every rank, then save or copy those."),)

    def kept_shards(self, context: Context, evidence: Evidence) -> tuple[Severity, Wording] | None:
        """For a save or a copy of this rank's shards, if the system has words of its own for it."""
        return None

    def replaced(self, swap: Replacement, names: Sequence[str]) -> Wording | None:
        """For a swap that this system made, or that was made under it."""
        return None

    def stale_alias(self, event: Event) -> tuple[str, str, Why]:
        """When the alias was read, what was seen, and why."""
        if uses.use_of(event).origin_stack < 0:
            label = "this tensor still has the values from before partitioning"
            why = because(FindingCause.ALIAS_FROM_BEFORE_PARTITIONING)
        else:
            label = "this tensor still has the values of an earlier gather"
            why = because(FindingCause.ALIAS_OF_OLD_GATHER)
        return "after the weight changed", label, why

    def no_engine(self, context: Context, event: Event) -> tuple[Why, tuple[Advice, ...]]:
        return because(FindingCause.NO_HOOKS), ()

    def idle_engine(self, context: Context, engine: Engine) -> tuple[Severity, Wording, list[int]] | None:
        """If this system's engine shards its model less than it seems to: the severity, the words, and the weights."""
        return None

    def kept_resident(self, context: Context, weights: Sequence[Parameter]) -> Wording | None:
        """Most of a model was gathered at once. The words for that, if the system's settings explain it."""
        return None

    def divergence_advice(self, context: Context, issued: Sequence[Event]) -> tuple[Advice, ...]:
        """For ranks that diverged at these collectives, if this system issued them for a reason of its own."""
        return ()

    def routing_advice(self, context: Context, router: str) -> tuple[Advice, ...]:
        """For a module of this class whose ranks called different children."""
        return ()

    def gradient_advice(self, context: Context, use: GradientUse) -> tuple[Advice, ...]:
        """How to do what a use of a gradient meant to do."""
        return (Advice("Use the whole gradient, between backward and the step."),)

    def in_forward(self, weight: Parameter, shard: Shape, width: int) -> tuple[Shape, bool]:
        """The weight's shape while its module runs on an input of this width, and whether it is still cut then."""
        return shard, any(placement.dim is not None for placement in weight.placements)

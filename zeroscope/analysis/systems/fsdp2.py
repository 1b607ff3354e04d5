"""FSDP2: DTensor weights that each unit gathers for its forward and backward."""

from __future__ import annotations

import ast

from zeroscope.analysis.context import Context
from zeroscope.analysis.evidence import Evidence
from zeroscope.analysis.explain import uses
from zeroscope.analysis.explain.advice import expression, receiver, running_call
from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.systems.base import (
    Wording,
    call_the_module,
    direct_forward,
    owner_name,
    spread,
)
from zeroscope.analysis.systems.dtensor import DTensors
from zeroscope.analysis.tracking.writes import LostWrites
from zeroscope.syntax.tree import called
from zeroscope.trace.catalog import Frame, Parameter, Shape, System
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import (
    EngineName,
    Event,
)
from zeroscope.trace.verdict import Advice


def _direct_forward(context: Context, event: Event) -> Frame | None:
    """The unit may be any module above the weight."""
    model = context.weight(event).model
    return direct_forward(
        context, event, {module.class_name for module in context.catalog.modules if module.model == model}
    )


def _outside_forward(context: Context, event: Event) -> bool:
    """The rank's exception came out of no module's call."""
    return event.rank in context.raised and context.raised[event.rank][1].module < 0


def _register_method(context: Context, event: Event, method: str) -> Advice:
    calls = (running_call(context, frame) for frame in context.frames(event.stack) if frame.user)
    owner = next((receiver(call) for call in calls if called(call) == method), None)
    spelled = ast.unparse(owner) if owner is not None else "model"
    return Advice(
        f"Have FSDP2 gather the unit for `{method}` as it does for `forward`. After `fully_shard`:",
        f'torch.distributed.fsdp.register_fsdp_forward_method({"model" if spelled == "self" else spelled}, "{method}")',
    )


class Fsdp2(DTensors):
    system = System.FSDP2
    engine = EngineName.FSDP2
    described = "sharded by FSDP2"
    gather_once = (
        Advice(
            "If the whole model fits on one GPU, keep it gathered while it generates, on every rank. Afterwards, set "
            "this back, and call `reshard()` on each unit:",
            "model.set_reshard_after_forward(False)",
        ),
    )

    def seen(self, context: Context, event: Event) -> str:
        return f"found the memory of the gathered weight freed; it is {spread(context.weight(event))}"

    def why_ungathered(self, context: Context, event: Event) -> Why:
        if _direct_forward(context, event):
            return because(FindingCause.FORWARD_CALLED_DIRECTLY)
        owner = owner_name(context, context.weight(event))
        if method := uses.use_of(event).method:
            return because(FindingCause.ENTERED_BY_OTHER_METHOD, owner=owner, method=method)
        if _outside_forward(context, event):
            return because(FindingCause.OUTSIDE_FSDP2_FORWARD)
        return because(FindingCause.FSDP2_UNIT_NOT_CALLED, owner=owner)

    def read_advice(self, context: Context, evidence: Evidence) -> tuple[Advice, ...]:
        if (caller := _direct_forward(context, evidence.first)) is not None:
            return (call_the_module(caller),)
        if method := uses.use_of(evidence.first).method:
            return (_register_method(context, evidence.first, method),)
        spelled = expression(context, evidence) if len(evidence.weights) == 1 else "weight"
        whole = Advice("Outside forward, take the whole value on every rank:", f"{spelled}.full_tensor()")
        if _outside_forward(context, evidence.first):
            return (whole, Advice("Or make the other tensor from the sharded weight, so that it is a DTensor too."))
        owner = owner_name(context, context.weight(evidence.first))
        inside = (
            f"Call the module that was given to `fully_shard`. Or, if {owner} has its own `fully_shard` call, remove "
            "that call so that the enclosing unit gathers the weight."
        )
        return (Advice(inside), whole)

    def write_advice(self, context: Context, evidence: Evidence) -> Advice:
        return Advice(
            "Write after the step, when the weight is its sharded DTensor again, or keep such state in a buffer."
        )

    def lost_write(self, context: Context, lost: LostWrites) -> Wording:
        return (
            super().lost_write(context, lost)._replace(why=because(FindingCause.RESHARD_STORES_NOTHING, system="FSDP2"))
        )

    def stale_alias(self, event: Event) -> tuple[str, str, Why]:
        why = because(FindingCause.GATHERED_MEMORY_FREED, system="FSDP2")
        return "after its memory was freed", "this tensor keeps its shape, but its memory is freed", why

    def in_forward(self, weight: Parameter, shard: Shape, width: int) -> tuple[Shape, bool]:
        """Its own cut, the first, is undone before the module runs."""
        cuts = [placement.dim for placement in weight.placements if placement.dim is not None][1:]
        rows, uneven = divmod(weight.shape[0], max(weight.gathered_shards, 1) if cuts[:1] == [0] else 1)
        return (width if uneven else rows, *shard[1:]), bool(cuts)

"""Inside a rank: whether a weight is gathered now, and what keeps it so."""

from __future__ import annotations

from dataclasses import dataclass

from zeroscope.capture.context import Context
from zeroscope.capture.model.parameter import Weight
from zeroscope.trace.catalog import NO_MODULE, Frame, innermost_user_frame
from zeroscope.trace.events import Cause, Guard, Phase, State


@dataclass(frozen=True)
class Holding:
    state: State
    cause: Cause
    """What brought it into that state."""
    module: str
    """The one whose hook gathered it, if any."""
    site: Frame | None
    """Where the user's code stood then."""
    guard: Guard
    holders: tuple[str, ...]
    """The modules whose hooks hold it, if the system tells."""
    backward: bool
    """The rank is in a backward pass."""


def holding(context: Context, weight: Weight) -> Holding:
    catalog, nodes, partitioned = context.recorder.catalog, context.models.nodes, weight.state is State.PARTITIONED
    cause, stack = (
        (weight.released_by, weight.released_stack) if partitioned else (weight.gathered_by, weight.gathered_stack)
    )
    with weight.layout.quietly():
        guard, modules = weight.layout.guard(weight), weight.layout.holders(weight, nodes.keys())
    numbers = sorted({nodes.by_id[id(module)].id for module in modules} - {NO_MODULE})
    # Each engine numbers its modules by itself, so another model's may seem to hold it too.
    holders = tuple(catalog.module_name(number) for number in numbers if catalog.modules[number].model == weight.model)
    module = "" if partitioned or weight.gathered_for == NO_MODULE else catalog.module_name(weight.gathered_for)
    site = innermost_user_frame(catalog.stack(stack))
    return Holding(weight.state, cause, module, site, guard, holders, context.phase is Phase.BACKWARD)

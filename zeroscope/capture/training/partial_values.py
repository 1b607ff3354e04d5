"""A sum or norm of a sharded DTensor is only this rank's share until it is reduced, and `.item()` takes it as it is."""

from __future__ import annotations

import sys
from typing import Any

from torch.distributed.tensor import DTensor

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.capture.uses.callers import caller_of
from zeroscope.origins import is_users
from zeroscope.patching.patches import Function
from zeroscope.syntax.operands import values_in
from zeroscope.trace.events import Gradient, GradientUse, Intent


def watch_partial_values(context: Context) -> None:
    def make(original: Function) -> Function:
        def to_number(tensor: Any, *args: Any) -> Any:
            if not context.local.inspecting and _is_partial(tensor):
                frame, _ = caller_of(sys._getframe(1))
                if is_users(frame.f_code.co_filename):
                    _record(context, tensor, frame)
            return original(tensor, *args)

        return to_number

    for name in ("item", "__float__"):
        context.patches.wrap(DTensor, name, make)


def _is_partial(tensor: Any) -> bool:
    mesh = tensor.device_mesh
    return any(placement.is_partial() and mesh.size(index) > 1 for index, placement in enumerate(tensor.placements))


def _record(context: Context, tensor: Any, frame: Any) -> None:
    """Under FSDP2 alone no activation is a DTensor, so a value that needs no gradient is of the gradients."""
    named = [(context.models.weights.get(value), attribute) for value, attribute in values_in(frame)]
    weights = [(weight, attribute) for weight, attribute in named if weight is not None]
    of_gradients = [weight for weight, attribute in weights if attribute == "grad"]
    if of_gradients or not (weights or tensor.requires_grad or not _has_gradients(context, tensor)):
        use = GradientUse(Intent.MEASURE, Gradient.PART, "item", allowed=allowed.get())
        context.recorder.fact(use, context.stacks.take(frame), of_gradients[0].id if of_gradients else -1)


def _has_gradients(context: Context, tensor: Any) -> bool:
    return any(
        weight.layout.capabilities.gathers
        and getattr(weight.tensor, "device_mesh", None) == tensor.device_mesh
        and weight.tensor.grad is not None
        for weight in context.models.all_weights()
    )

"""`to_empty` gives each place its own tensor, which undoes a tie. It matters once the two are trained."""

from __future__ import annotations

from zeroscope.capture.context import Context
from zeroscope.capture.unwritten.slot import Slot
from zeroscope.trace.events import TO_EMPTY, Replacement


def check_at_first_step(context: Context, slots: list[Slot]) -> None:
    """`slots` had one tensor, and have several now. The program may yet tie them again."""

    def check() -> None:
        context.after_step.remove(check)
        models = context.models
        found = [models.weights.get(slot.tensor) for slot in slots if slot.tensor is not None]
        weights = [weight for weight in dict.fromkeys(found) if weight is not None and weight.owners]
        if len(weights) > 1 and all(context.recorder.catalog.parameters[weight.id].trainable for weight in weights):
            first, *others = weights
            if not any(slot.reported for slot in slots):
                for weight in others:
                    split = Replacement(
                        weight.owners[0], first.names[0], "", by=TO_EMPTY, untied=True, allowed=slots[0].allowed
                    )
                    context.recorder.fact(split, slots[0].stack, weight.id)

    context.after_step.append(check)

"""Records a model that `from_pretrained` loaded whole before the Trainer was asked for ZeRO-3."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from zeroscope.capture.context import Context
from zeroscope.capture.model.loads import Loads
from zeroscope.capture.model.parameter import Weight
from zeroscope.capture.model.registry import slots
from zeroscope.capture.stacks import Mark
from zeroscope.trace.catalog import System
from zeroscope.trace.events import Reason, Unsharded


def watch_early_loads(context: Context, loads: Loads) -> None:
    early: list[tuple[weakref.ref[Any], Mark]] = []

    def is_asked_for() -> bool:
        details = context.recorder.catalog.details
        return any(isinstance(detail, Unsharded) and detail.reason is Reason.ASKED_FOR for detail in details)

    def partitioned(model: Any) -> list[Weight]:
        weights = (context.models.weights.get(tensor) for *_, tensor in slots(model))
        return [weight for weight in dict.fromkeys(weights) if weight and weight.layout.system is System.ZERO3]

    def note(model: Any, _: object) -> None:
        if not is_asked_for() and not partitioned(model):
            early.append((weakref.ref(model), context.stacks.mark(sys._getframe())))

    def record() -> None:
        while early:
            reference, mark = early.pop()
            if (model := reference()) is not None and (weights := partitioned(model)) and is_asked_for():
                fact = Unsharded(tuple(weight.id for weight in weights), Reason.LOADED_EARLY)
                context.recorder.fact(fact, context.stacks.resolve(mark))

    loads.after_from_pretrained.append(note)
    loads.at_forward.append(record)

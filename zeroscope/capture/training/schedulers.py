"""Records who moves each scheduler of the learning rate: an engine, or a line of the program's or of its trainer's."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from zeroscope.capture.allow import allowed
from zeroscope.capture.context import Context
from zeroscope.patching.patches import Function
from zeroscope.trace.events import Cause, SchedulerStep


def watch_schedulers(context: Context) -> None:
    movers: weakref.WeakKeyDictionary[Any, set[bool]] = weakref.WeakKeyDictionary()

    def stepping(original: Function) -> Function:
        def step(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
            by_engine = context.local.cause is Cause.STEP
            # Its constructor takes a step too.
            if getattr(scheduler, "_step_count", 1) and by_engine not in (seen := movers.setdefault(scheduler, set())):
                seen.add(by_engine)
                context.recorder.fact(SchedulerStep(by_engine, allowed.get()), context.stacks.take())
            return original(scheduler, *args, **kwargs)

        return step

    context.patches.wrap(LRScheduler, "step", stepping)
    context.light.lifts(LRScheduler, "step")

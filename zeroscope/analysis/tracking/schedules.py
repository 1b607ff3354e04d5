"""Finds a schedule that has left the learning rate at 0 for much of the run."""

from __future__ import annotations

from typing import Final, NamedTuple

from zeroscope.analysis.context import Context
from zeroscope.analysis.explain.causes import because
from zeroscope.analysis.systems.base import Wording
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.events import Event, SchedulerStep, StepSize
from zeroscope.trace.verdict import Advice
from zeroscope.trace.verification import Quantity

_FEWEST_STEPS: Final = 4
_SHARE: Final = 1 / 3
PREPARED_SCHEDULER: Final = Advice(
    "A scheduler that accelerate has prepared moves once for each process. Leave it out of `prepare`, or multiply its "
    "lengths by `accelerator.num_processes`."
)
_BY_ENGINE: Final = Advice(
    "`engine.step()` moves the scheduler that `deepspeed.initialize` was given, at every update. Size it in updates "
    "and never step it yourself. Or, for a schedule in epochs, leave it out of `initialize`."
)
_TOO_SHORT: Final = Advice(
    "Size the schedule for all the times that this line runs. After a resume, it goes on from the checkpoint's step."
)


class IdleSchedule(NamedTuple):
    events: list[Event]
    """Where each rank moves the scheduler."""
    step: int
    wording: Wording


class Schedules:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rates: dict[int, float] = {}
        """The highest of all ranks, optimizers and groups, by step."""
        self._moves: dict[bool, list[Event]] = {}
        """By whether an engine made them."""

    def see(self, event: Event) -> None:
        if isinstance(fact := event.detail, StepSize) and fact.rates:
            self._rates[fact.step] = max(self._rates.get(fact.step, 0.0), *fact.rates)
        elif isinstance(fact, SchedulerStep):
            self._moves.setdefault(fact.by_engine, []).append(event)

    def idle(self) -> IdleSchedule | None:
        context, told = self._context, self._context.about.verification
        is_told = told is not None and any(found.quantity is Quantity.SCHEDULE for found in told.differences.values())
        if not self._moves or not self._rates or context.run is None or context.about.rehearsal or is_told:
            return None
        learning = max((step for step, rate in self._rates.items() if rate > 0), default=-1)
        idle, steps = sorted(step for step in self._rates if step > learning), max(self._rates) + 1
        if len(idle) < _FEWEST_STEPS or steps - idle[0] < _SHARE * (steps - min(self._rates)):
            return None
        events = self._moves.get(True) or self._moves[False]
        is_prepared = any(frame.is_in("accelerate.scheduler") for frame in context.frames(events[0].stack))
        advice = _BY_ENGINE if True in self._moves else PREPARED_SCHEDULER if is_prepared else _TOO_SHORT
        also = ". Both the engine and the program move it" if len(self._moves) > 1 else ""
        title = f"the learning rate is 0 from step {idle[0]:,} of {steps:,} on, so no weight is updated"
        why = because(FindingCause.SCHEDULE_ENDED_EARLY, also=also)
        return IdleSchedule(events, idle[0], Wording(title, "this moves the scheduler", why, (advice,)))

"""Ends a dry run after the steps that were asked for, or once they repeat and going on would be slow."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch

from zeroscope.capture.context import Context
from zeroscope.patching.patches import Patches
from zeroscope.simulate.dry.memory.account import Account
from zeroscope.simulate.stopping import Stop
from zeroscope.trace.events import Event, Halt, Halted, Kind, Phase

_SLOW = 150_000
"""Operators, which take some ten seconds. Counting them makes a run end at the same place on every machine."""
_VERY_SLOW = 600_000
_A_STEP = 1_000
"""As many operators take as long as the libraries' own work in a small step."""
_SETTLED = 3
"""The first step makes the optimizer's state, and the second is the first to prefetch."""


class Stopping:
    def __init__(
        self, context: Context, account: Account, patches: Patches, calls: Callable[[], int], steps: int | None
    ) -> None:
        """`steps` is 0 to stop when the steps repeat, and None in a rehearsal, which ends its own loops."""
        self._context, self._account, self._calls, self._steps = context, account, calls, steps
        self._stop = Stop(context, patches).before_next_step
        self._called: set[int] = set()
        self._known = 0
        """The number of modules that had been called before this step."""
        self._held: list[int] = []
        self._held_at_calls: list[int] = []
        """In a rehearsal: before each of the first calls of an evaluation."""
        self._start: int | None = None
        self._last_backward = self._last_written = 0
        self._forwards = 0
        """Calls of a model since the last backward."""
        context.after_step.append(self._after_step)
        context.recorder.listen(lambda event: self._called.add(event.subject), [Kind.ENTER])
        context.recorder.listen(self._at_phase, [Kind.PHASE])

    def _at_phase(self, _: Event) -> None:
        phase, calls = self._context.phase, self._calls()
        if phase is Phase.BACKWARD:
            self._last_backward, self._forwards, self._held_at_calls = calls, 0, []
        elif phase is Phase.FORWARD:
            if self._start is None:
                self._start = self._last_backward = calls
            self._forwards += 1
            if calls - self._last_written > _SLOW:  # The ledger of a long evaluation would fill the memory.
                self._write(self._context.recorder.step)
            if self._steps is None and len(self._held_at_calls) < _SETTLED and not torch.is_grad_enabled():
                self._measure_call()
            if not self._steps and self._forwards > _SETTLED and calls - self._last_backward > _VERY_SLOW:
                self._stop(Halted(Halt.CALLS, self._forwards))

    def _measure_call(self) -> None:
        self._write(self._context.recorder.step)
        self._held_at_calls.append(self._account.held)
        if len(self._held_at_calls) == _SETTLED:  # The first rise is the result that a loop holds until its next turn.
            self._account.call_growth = max(self._account.call_growth, self._account.held - self._held_at_calls[-2])

    def _write(self, step: int) -> None:
        self._last_written = self._calls()
        self._account.write(step)

    def _after_step(self) -> None:
        steps = self._context.recorder.step
        self._write(steps - 1)
        if len(self._held) >= steps:  # a second optimizer in the same step
            return
        self._held.append(self._account.held)
        repeats, self._known = len(self._called) == self._known, len(self._called)
        rises = [after - before for before, after in pairwise(self._held[-3:])]
        growth = max(min(rises), 0) if len(rises) == 2 else 0
        spent = self._calls() - (self._start or 0) + steps * _A_STEP
        if self._steps is None:
            self._account.step_growth = growth
        elif self._steps:
            if steps >= self._steps:
                self._stop(Halted(Halt.ASKED, steps, growth))
        elif repeats and spent > (_SLOW if steps >= _SETTLED else _VERY_SLOW):
            self._stop(Halted(Halt.REPEATS, steps, growth))

"""Ends a hand-written training loop once it has shown what it does, so that the code after it runs."""

from __future__ import annotations

import contextlib
import dis
import itertools
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Final

from zeroscope.capture.uses.callers import CallerRole, declare_role
from zeroscope.simulate.rehearsal.schedule.periodic import PeriodicTests
from zeroscope.simulate.rehearsal.schedule.probes import Sites
from zeroscope.simulate.rehearsal.schedule.shortening import Shortening
from zeroscope.simulate.stopping import Stop
from zeroscope.trace.events import Halt, Halted, JobStage
from zeroscope.trace.rehearsal import EndedLoop, LoopEnd
from zeroscope.trace.rehearsal_notes import BUDGET_SECONDS, STEPS_COMPARED, LoopEnded

declare_role(__name__, CallerRole.DISPATCH)

_LEAST_STEPS: Final = 4
"""ZeRO-3 prefetches from the second step on, and a counter shows that it is one in three."""
_USUAL_STEPS: Final = 8
_STEPS_TO_TAKE_EARLY: Final = 3
_STEPS_TO_LAST_BATCH: Final = 4
_PATIENCE_SECONDS: Final = 2.0
"""How long a rank waits for rank 0 to decide, which may never finish this step."""
_ENDLESS: Final = object()


class _Order(StrEnum):
    GO_ON = "go on"
    TAKE_EARLY = "take early"
    END_ALL_SEEN = LoopEnd.ALL_SEEN
    END_BUDGET = LoopEnd.BUDGET
    END_ASKED = LoopEnd.ASKED


@dataclass(eq=False)
class _Loop:
    site: int
    steps: int = 0
    turns: int = 0
    end_at: float = math.inf
    """The step after which it gets no further turn."""
    why: LoopEnd = LoopEnd.ALL_SEEN


class Loops:
    """All ranks must end a loop at the same step, and so must a twin. So each step's order is a file in `orders`."""

    def __init__(
        self, shortening: Shortening, stop: Stop, sites: Sites, ran: set[int], tests: PeriodicTests, orders: Path
    ) -> None:
        self._shortening, self._context, self._stop = shortening, shortening.context, stop
        self._sites, self._ran, self._tests, self._orders = sites, ran, tests, orders
        self._open: list[_Loop] = []
        self._step = self._first_step = self._owed_until = 0
        self._began = 0.0
        self._taken_early_at = -1
        self._ways_out: set[int] = set()
        self._has_hidden_loop = False
        self._context.after_step.append(self._after_step)

    def run_on(self, steps: int) -> None:
        """For the steps that follow a checkpoint."""
        self._owed_until = self._context.recorder.step + steps

    def turns(self, site: int, items: Iterable[Any] | Any = _ENDLESS) -> Iterator[Any]:
        return self._turns(_Loop(site), itertools.repeat(None) if items is _ENDLESS else iter(items))

    def _turns(self, loop: _Loop, items: Iterator[Any]) -> Iterator[Any]:
        self._open.append(loop)
        try:
            while self._context.recorder.step < loop.end_at:
                loop.turns += 1
                try:
                    yield next(items)
                except StopIteration:
                    break
        except GeneratorExit:
            # `break` and `return` drop the iterator with an instruction of their own, and an exception does not.
            caller = sys._getframe().f_back
            if caller is None or dis.opname[caller.f_code.co_code[caller.f_lasti]] != "POP_TOP":
                return
        finally:
            self._open.remove(loop)
        if loop.steps:
            self._after_loop(loop)

    def _after_loop(self, loop: _Loop) -> None:
        if loop.end_at < math.inf and not any(outer.end_at < math.inf for outer in self._open):
            ended = EndedLoop(self._sites.all[loop.site].frame, self._step - self._first_step, loop.why)
            self._shortening.notes.write(LoopEnded(ended))
        if loop.steps < 2 or any(outer.steps for outer in self._open):
            return
        # If it comes back by the same way, then a loop with no probe is around it.
        way = self._context.stacks.take()
        self._has_hidden_loop |= way in self._ways_out
        self._ways_out.add(way)
        if not self._has_hidden_loop:
            self._first_step, self._began, self._taken_early_at = self._step, 0.0, -1
            self._shortening.stages.enter(JobStage.EXPORT)

    def _after_step(self) -> None:
        step = self._context.recorder.step
        if step == self._step or self._shortening.trainer is not None:
            self._first_step += step - self._step
            self._step = step
            return
        self._step, self._began = step, self._began or time.monotonic()
        for loop in self._open:
            loop.steps += 1
        if any(loop.end_at < math.inf for loop in self._open):
            if step > max(loop.end_at for loop in self._open if loop.end_at < math.inf) + STEPS_COMPARED:
                # The steps are taken by an inner loop that has no probe.
                self._stop.before_next_step(Halted(Halt.NO_WAY_OUT, step))
            return
        order = self._agreed_order()
        if order is _Order.TAKE_EARLY:
            self._taken_early_at = step
            self._tests.take_early()
        elif order is not _Order.GO_ON:
            self._end(LoopEnd(order))

    def _agreed_order(self) -> _Order:
        path, deadline = self._orders / f"order-{self._step}", time.monotonic() + _PATIENCE_SECONDS
        while self._context.recorder.rank and not path.is_symlink() and time.monotonic() < deadline:
            time.sleep(0.0005)
        with contextlib.suppress(FileExistsError):
            path.symlink_to(self._own_order())
        return _Order(os.readlink(path))

    def _own_order(self) -> _Order:
        steps, asked = self._step - self._first_step, self._shortening.steps
        spent, waiting = time.monotonic() - self._began, self._tests.steps_to_wait()
        may_take_early = bool(waiting) and self._taken_early_at < 0
        if asked:
            is_last_chance = waiting > asked - steps and asked - steps == STEPS_COMPARED + 1
            if may_take_early and is_last_chance:
                return _Order.TAKE_EARLY
            return _Order.END_ASKED if steps >= asked else _Order.GO_ON
        is_taking_early = 0 <= self._taken_early_at > self._step - _STEPS_TO_TAKE_EARLY and bool(waiting)
        if steps < _LEAST_STEPS or self._step < self._owed_until or is_taking_early:
            return _Order.GO_ON
        if may_take_early:
            return _Order.TAKE_EARLY if spent / (steps - 1) * waiting > BUDGET_SECONDS - spent else _Order.GO_ON
        if spent > BUDGET_SECONDS:
            return _Order.END_BUDGET
        return _Order.GO_ON if steps < _USUAL_STEPS or self._has_lines_to_run() else _Order.END_ALL_SEEN

    def _has_lines_to_run(self) -> bool:
        """In the innermost loop that has taken several steps. An accumulation's loop takes one."""
        repeating = [loop for loop in self._open if loop.steps > 1]
        if not repeating:
            return False
        first, last_line = self._sites.all[repeating[-1].site]
        waiting = (self._sites.all[site].frame for site in self._sites.worth_running - self._ran)
        return any(frame.file == first.file and first.line <= frame.line <= last_line for frame in waiting)

    def _end(self, why: LoopEnd) -> None:
        """The first time, an inner loop ends alone: the end of an epoch may save, and steps must follow that."""
        shortening, repeating = self._shortening, [loop for loop in self._open if loop.steps > 1]
        if not repeating or self._has_hidden_loop:
            self._stop.before_next_step(Halted(Halt.ASKED if why is LoopEnd.ASKED else Halt.NO_WAY_OUT, self._step))
            return
        is_first_epoch = len(repeating) > 1 and repeating[-2].turns == 1 and why is not LoopEnd.ASKED
        ending = self._open[self._open.index(repeating[-1]) :] if is_first_epoch else self._open
        to_last_batch = _STEPS_TO_LAST_BATCH if shortening.batches.open_epochs and why is not LoopEnd.ASKED else 0
        shortening.batches.skip_to_last()
        shortening.has_short_epoch = True
        for loop in ending:
            is_inside_epoch = self._open.index(loop) >= self._open.index(repeating[-1])
            loop.end_at, loop.why = self._step + to_last_batch * is_inside_epoch, why

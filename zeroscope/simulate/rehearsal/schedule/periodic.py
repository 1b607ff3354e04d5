"""Follows the user's tests of the form `step % period == 0`, and has a distant one hold once, ahead of its step."""

from __future__ import annotations

from dataclasses import dataclass

from zeroscope.capture.context import Context
from zeroscope.simulate.rehearsal.notes import NoteWriter
from zeroscope.simulate.rehearsal.schedule.probes import Sites
from zeroscope.trace.rehearsal_notes import TakenEarly

_STEPS_TO_ALIGN = 2


@dataclass
class _Test:
    count: int
    """The left side, when it was last evaluated."""
    step: int
    first: tuple[int, int]
    """Both, when it was first evaluated in training."""
    increase: int = 0
    is_periodic: bool = False
    has_held: bool = False
    distance: int = 0
    """How much the left side has yet to grow."""


class PeriodicTests:
    def __init__(self, context: Context, notes: NoteWriter, sites: Sites) -> None:
        self._context, self._notes, self._sites = context, notes, sites
        self._tests: dict[int, _Test] = {}
        self._passes_at_step = 0
        self._early_from = -1
        context.after_step.append(lambda: setattr(self, "_passes_at_step", context.backward_passes))

    def steps_to_wait(self) -> float:
        """Until every periodic test that is being evaluated has held. 0 if all have."""
        now = self._context.recorder.step
        waiting = [test for test in self._tests.values() if test.is_periodic and not test.has_held]
        return max(
            (
                test.distance * max(test.step - test.first[1], 1) / max(test.count - test.first[0], 1)
                for test in waiting
                if now - test.step <= 1
            ),
            default=0,
        )

    def take_early(self) -> None:
        self._early_from = self._context.recorder.step

    def _is_time(self) -> bool:
        """Right after a step if the test is evaluated there, as a checkpoint inside an accumulation would lose it."""
        waited = self._context.recorder.step - self._early_from
        if self._early_from < 0 or waited > _STEPS_TO_ALIGN:
            return False
        return self._context.backward_passes == self._passes_at_step or waited == _STEPS_TO_ALIGN

    def holds(self, site: int, count: int, period: int, remainder: int, may_take_early: bool) -> bool:
        if not self._context.backward_passes:
            return count % period == remainder
        step, holds = self._context.recorder.step, count % period == remainder
        if (test := self._tests.get(site)) is None:
            # A test inside another's branch is evaluated too seldom to show that it counts steps.
            on_counter = any(other.is_periodic and other.count == count for other in self._tests.values())
            test = self._tests[site] = _Test(count, step, (count, step), is_periodic=on_counter)
        elif count != test.count:
            test.is_periodic |= count - test.count == test.increase > 0
            test.increase = count - test.count
        test.count, test.step, test.distance = count, step, (remainder - count) % period
        if not holds and test.is_periodic and not test.has_held and may_take_early and self._is_time():
            self._notes.write(TakenEarly(self._sites.all[site].frame))
            holds = True
        test.has_held |= holds and count > 0  # Many branches leave step 0 out.
        return holds

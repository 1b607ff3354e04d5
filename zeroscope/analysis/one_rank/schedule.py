"""Compares the shape of the learning rate's schedule.

One rank may take more steps for the same epochs, and its rate may be scaled. So two schedules have the same shape if
they agree, up to a factor, either step by step or by the share of the run. The warm-up is left out of the latter, as
programs give its length in steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from zeroscope.analysis.explain.causes import Why, because
from zeroscope.analysis.one_rank.samples import Values
from zeroscope.trace.causes import FindingCause
from zeroscope.trace.step_notes import StepNotes
from zeroscope.trace.verification import Difference, Quantity

_TOLERANCE: Final = 0.05
"""As a share of the peak rate."""
_FLOOR: Final = 0.15
"""A schedule that has come down to this share of its peak has run its course. Many end at a tenth."""
_EARLY: Final = 0.75
"""A schedule that has run its course by this share of the run is too short."""
_FEWEST_STEPS: Final = 4


@dataclass(frozen=True)
class _Curve:
    rates: Values

    @cached_property
    def decay(self) -> Values:
        """From the peak on, as shares of it."""
        peak = int(self.rates.argmax())
        return self.rates[peak:] / (self.rates[peak] or 1)

    @property
    def bottom(self) -> int:
        """The first step, from the peak, at which the rate is at its lowest."""
        return int(np.flatnonzero(self.decay <= self.decay.min() + 1e-9)[0])

    @property
    def bottom_step(self) -> int:
        return len(self.rates) - len(self.decay) + self.bottom

    @property
    def ends_with_run(self) -> bool:
        """The last step's rate is one move short of the schedule's end."""
        next_rate = 2 * self.decay[-1] - self.decay[-2] if len(self.decay) > 1 else 1
        return bool(next_rate <= _FLOOR) and self.bottom > _EARLY * (len(self.decay) - 1)

    @property
    def has_come_down(self) -> bool:
        return self.ends_with_run or bool(self.decay.min() <= 2 * _FLOOR)

    @property
    def ends_early(self) -> bool:
        return bool(self.decay.min() <= _FLOOR) and self.bottom <= _EARLY * (len(self.decay) - 1)

    def __str__(self) -> str:
        peak, bottom, count = self.rates.max(), self.bottom_step, len(self.rates)
        if self.ends_early:
            return f"falls from {peak:.3g} to {self.rates[bottom]:.3g} by step {bottom} of {count}"
        return f"falls from {peak:.3g} to {self.rates[-1]:.3g} in its {count} steps"


def _agree_by_step(ranks: _Curve, alone: _Curve) -> bool:
    count = min(len(ranks.rates), len(alone.rates))
    first, second = (curve.rates[:count] / (curve.rates[:count].max() or 1) for curve in (ranks, alone))
    return bool(np.abs(first - second).max() <= _TOLERANCE)


def _agree_by_share(ranks: _Curve, alone: _Curve) -> bool:
    """Each rate of the shorter lies among those of the longer at that share of the run, give or take a step."""
    shorter, longer = sorted((ranks.decay, alone.decay), key=len)
    stretch = len(longer) / len(shorter)
    nearby = (longer[max(int((at - 1) * stretch), 0) : int((at + 2) * stretch)] for at in range(len(shorter)))
    return all(
        near.min() - _TOLERANCE <= rate <= near.max() + _TOLERANCE for rate, near in zip(shorter, nearby, strict=True)
    )


def _effect(ranks: _Curve) -> str:
    if not ranks.ends_early:
        return f"ends at {ranks.rates[-1]:.3g}"
    share = ranks.bottom_step / len(ranks.rates)
    when = "half way" if 0.4 <= share <= 0.6 else f"after {share:.0%} of the run"
    return f"reaches {ranks.rates[ranks.bottom_step]:.3g} {when}"


def _fault(ranks: _Curve, alone: _Curve, moves: int, moves_alone: int) -> Why | None:
    if len(ranks.decay) < _FEWEST_STEPS:
        return None
    if alone.ends_with_run and len(alone.rates) > len(ranks.rates) and not ranks.has_come_down:
        return because(FindingCause.SCHEDULE_TOO_LONG, alone=f"{len(alone.rates):,}", steps=f"{len(ranks.rates):,}")
    if _agree_by_step(ranks, alone) or _agree_by_share(ranks, alone):
        return None
    moves_each_epoch = 0 < moves_alone <= len(alone.rates) / 2
    more_steps = 1 if moves_each_epoch else len(alone.rates) / len(ranks.rates)
    times = round(moves / moves_alone * more_steps) if moves_alone else 0
    if times > 1 and (ranks.ends_early or moves_each_epoch):
        words = "twice" if times == 2 else f"{times} times"
        return because(FindingCause.SCHEDULER_MOVES_FOR_EACH_RANK, times=words, effect=f"the rate {_effect(ranks)}")
    if ranks.ends_early and alone.ends_with_run:
        return because(FindingCause.SCHEDULE_TOO_SHORT, effect=_effect(ranks))
    return None


@dataclass(frozen=True)
class ScheduleOutcome:
    difference: Difference | None = None
    is_equal: bool = False
    """With neither, the two differ in a way that need not be a fault."""


def has_schedule(notes: StepNotes) -> bool:
    return any(len(set(rates)) > 1 for rates in notes.rates)


def compare_schedules(ranks: Sequence[StepNotes], alone: StepNotes) -> ScheduleOutcome:
    first = ranks[0]
    is_equal = len(first.rates) == len(alone.rates)
    for on_ranks, on_one in zip(first.rates, alone.rates, strict=False):
        curves = _Curve(np.array(on_ranks)), _Curve(np.array(on_one))
        if (why := _fault(*curves, first.scheduler_moves, alone.scheduler_moves)) is not None:
            step, site = curves[0].bottom_step, first.scheduler_site or first.optimizer_site
            return ScheduleOutcome(
                Difference(
                    Quantity.SCHEDULE, 0, step, str(curves[0]), str(curves[1]), measure=why.text, site=site,
                    on_one_rank=True, cause=why.cause,
                )
            )  # fmt: skip
        is_equal = is_equal and (_agree_by_step(*curves) or _agree_by_share(*curves))
    return ScheduleOutcome(is_equal=is_equal)

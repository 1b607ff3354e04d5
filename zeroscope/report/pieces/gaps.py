"""Where a long run's events were left out."""

from __future__ import annotations

from typing import NamedTuple

from zeroscope.formatting import counted
from zeroscope.trace.events import Kind, Skipped
from zeroscope.trace.run import Rank, Run


class Gap(NamedTuple):
    start: int
    end: int
    """Microseconds, as `start` is."""
    label: str


def _label(skipped: Skipped) -> str:
    if skipped.iterations:
        return f"{counted(skipped.iterations, 'iteration')} left out"
    if skipped.first_step == skipped.last_step:
        return f"{counted(skipped.events, 'event')} left out"
    return f"steps {skipped.first_step:,} to {skipped.last_step:,} left out"


def gaps(run: Run, rank: Rank) -> dict[int, Gap]:
    """By the position of the event that stands for each. A gap lasts until the event after that."""
    times = rank.rows["time"]
    return {
        event.position: Gap(event.time, int(times[min(event.position + 1, len(times) - 1)]), _label(event.detail))
        for event in run.events(rank, rank.positions(Kind.FACT))
        if isinstance(event.detail, Skipped)
    }

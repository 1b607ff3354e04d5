"""What is known about a run that was recorded with `--light`."""

from __future__ import annotations

from zeroscope.trace.catalog import Record


class StepRange(Record, frozen=True):
    first: int
    last: int


class Light(Record, frozen=True):
    steps: tuple[StepRange, ...] = ()
    """Those in which some rank did not watch the inside of a forward, a backward or an engine's step."""
    dropped: tuple[StepRange, ...] = ()
    """Those that some rank's stream no longer holds."""
